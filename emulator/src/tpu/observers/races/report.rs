//! Puts races into words.

use super::{Race, Route, Watched};
use crate::check::Waiver;
use crate::tpu::events::Transfer;
use crate::tpu::memory::View;
use crate::tpu::observers::reporter::{Reporter, element};
use crate::{AccessKind, Fault, Kind, Party, Severity};

pub(super) fn dma_action(kind: AccessKind, by_pipeline: bool) -> String {
    let starter = if by_pipeline { "has the pipeline start" } else { "starts" };
    format!("{starter} a DMA that {kind}s it")
}

pub(super) fn unstarted_device(
    &Transfer { site, target, .. }: &Transfer,
    device: u32,
    run: &mut Reporter,
) {
    let name = &run.arrays[target.allocation].name;
    let message = format!("a DMA writes `{name}` on device {device}, which may not have started");
    let fault = Fault::new(Kind::Race, message)
        .in_buffer(name, None)
        .with_note("the devices are not synchronised at the start of a kernel that has its own barrier semaphore")
        .with_help("first wait on the barrier semaphore for a signal from that device");
    let severity = if run.waivers.excuse(Waiver::DmaToUnstartedDevice) {
        Severity::Warning
    } else {
        Severity::Error
    };
    run.add(severity, fault, run.here(site, "starts the DMA"), None);
}

impl Race {
    /// The fault, and the party of the earlier access.
    pub(super) fn describe(&self, view: &View, watched: Watched, run: &Reporter) -> (Fault, Party) {
        let action = match &self.old.end {
            Route::Core(_) | Route::Atomic(_) => format!("{}s it", self.old.kind),
            route => dma_action(self.old.kind, matches!(route, Route::Pipeline(_))),
        };
        (self.fault(view, watched, run), run.party(self.old.by, &action))
    }

    fn fault(&self, view: &View, watched: Watched, run: &Reporter) -> Fault {
        let (array, &Race { bit, ref old }) = (&run.arrays[view.allocation], self);
        let index = array.index(bit);
        let (place, kind) = (element(&array.name, &index), old.kind);
        let fault = |message| Fault::new(Kind::Race, message).in_buffer(&array.name, Some(index));
        let outlived_a_wait = old.end.flight().is_some_and(|flight| {
            flight.0.outlived_a_wait.get() && flight.0.awaited.get().is_none()
        });
        if old.by.core != run.core && !outlived_a_wait && run.topology.subcores.is_some() {
            return fault(format!("two subcores use {place}, and one of them writes it"))
                .with_help(
                    "give each subcore its own part, or `wait()` for the copy and then synchronise with a `plsc.subcore_barrier()` or a semaphore",
                );
        }
        if old.by.core != run.core && !outlived_a_wait {
            let (note, help) = match watched {
                Watched::Everything => (
                    "a remote DMA lands at any time between its `start()` and the receiver's wait",
                    "have the receiver `wait_recv()` before it uses the buffer, and signal the \
                     sender when it is done with it, before the next copy starts",
                ),
                _ => (
                    "the cores share a parallel grid axis, and nothing orders their steps",
                    "give each index of a parallel axis its own part of the array, or mark the \
                     axis \"arbitrary\" in `dimension_semantics`",
                ),
            };
            let message = format!("two cores use {place}, and one of them writes it");
            return fault(message).with_note(note).with_help(help);
        }
        let fault = fault(format!("{place} is used while a DMA may still {kind} it"));
        match old.end {
            Route::Pipeline(_) => fault
                .with_note("the pipeline fetches a step ahead, and writes back a step behind")
                .with_help(
                    "keep neighbouring grid steps from touching the same part of this array, or \
                     drop its entry in `input_output_aliases`",
                ),
            _ if outlived_a_wait => fault
                .with_note(
                    "another DMA on the same semaphore could have satisfied the wait between the two accesses",
                )
                .with_help(
                    "give each copy a semaphore of its own, or `wait()` for all of them first",
                ),
            _ => fault.with_help("call the copy's `wait()` first"),
        }
    }
}
