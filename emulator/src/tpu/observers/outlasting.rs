//! DMAs that outlast their kernel: the uses of those that earlier launches have left in flight, and
//! a record of those that this one leaves.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Parameter, Space};

use super::doubt::Doubt;
use super::reporter::{Reporter, element};
use crate::handover::{InFlight, Left, Semaphore, Uses};
use crate::tpu::events::{Event, Transfer};
use crate::tpu::memory::{AllocationId, View, for_each_run};
use crate::{Fault, Kind};

/// Further DMAs, and those of more stretches than are left, are only counted. No launch that shares
/// semaphores is proved in any case.
const MAX_IN_FLIGHT: usize = 1 << 12;
const MAX_STRETCHES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Outlasting {
    /// The buffer that each allocation of semaphores stands for.
    operands: FxHashMap<AllocationId, usize>,
    /// The others are the kernel's own.
    arrays: Vec<AllocationId>,
    /// Those of them that the caller keeps in VMEM.
    in_vmem: Vec<AllocationId>,
    /// With the signals that a schedule holds back. Until it is taken over, an allocation is unknown.
    counts: FxHashMap<(AllocationId, u64), i64>,
    uses: BTreeMap<Semaphore, Uses>,
    inherited: Vec<InFlight>,
    /// Each with the name of its buffer, if that ends with the kernel.
    started: Vec<(InFlight, Option<String>)>,
    stretches: usize,
}

fn place(semaphore: &View) -> (AllocationId, u64) {
    (semaphore.allocation, semaphore.dense_bits().map_or(0, |bits| bits.start))
}

impl Outlasting {
    pub fn new(run: &Reporter) -> Option<Box<Self>> {
        let inherited = run.options.handover.as_ref().map_or(Vec::new(), |it| it.inherited.clone());
        let is_shared = |parameter: &Parameter| matches!(parameter, Parameter::Semaphores { .. });
        (!inherited.is_empty() || run.program.parameters.iter().any(is_shared))
            .then(|| Outlasting { inherited, ..Outlasting::default() }.into())
    }

    pub fn observe(&mut self, event: Event, run: &mut Reporter) {
        match event {
            Event::Operand { parameter, array, .. } => {
                self.arrays.push(array.allocation);
                let site = run.program.call_site;
                if self.inherited.iter().any(|old| old.buffers.contains(&array.allocation.0)) {
                    run.doubt(site, Doubt::InheritedDma);
                }
                match &run.program.parameters[parameter] {
                    Parameter::Scalars { .. } => {
                        self.check(site, "prefetches it", false, array, None, run);
                    }
                    Parameter::Whole { buffer, .. } if buffer.space == Space::Vmem => {
                        self.in_vmem.push(array.allocation);
                    }
                    _ => {}
                }
            }
            Event::TakenOver { semaphores, counts } => {
                self.operands.insert(semaphores.allocation, counts.allocation.0);
            }
            Event::Loaded { site, view, .. } => {
                self.check(site, "reads it", false, view, None, run)
            }
            Event::Stored { site, view, mask, .. } => {
                self.check(site, "writes it", true, view, mask.map(|mask| mask.1), run);
            }
            Event::DmaStarted(transfer)
                if transfer.amount != 0 && !self.moves_into_window(transfer, run) =>
            {
                self.start_dma(transfer, run);
            }
            Event::Signalled { site, semaphore, amount } => {
                self.signal(site, semaphore, amount, false, run);
            }
            Event::Awaited { site: Some(site), semaphore, amount } => {
                let Some(key) = self.key(semaphore) else { return };
                let count = self.counts.entry(place(semaphore)).or_default();
                *count = count.saturating_sub(amount);
                let goes_on = |it: &InFlight| it.semaphore != Some(key) || *count >= it.threshold;
                self.inherited.retain(goes_on);
                self.started.retain(|it| goes_on(&it.0));
                self.uses.entry(key).or_default().wait = Some(run.here(site, "waits for it last"));
            }
            _ => {}
        }
    }

    pub fn end(&mut self, run: &mut Reporter) {
        let mut in_flight = std::mem::take(&mut self.inherited);
        for (dma, own_buffer) in std::mem::take(&mut self.started) {
            let Some(name) = own_buffer else {
                in_flight.push(dma);
                continue;
            };
            let message = format!("the kernel ends while a DMA may still {} `{name}`", verb(&dma));
            let fault = Fault::new(Kind::Race, message)
                .in_buffer(name, None)
                .with_note("scratch buffers and pipelined blocks last only as long as their kernel, and the next kernel reuses their memory")
                .with_help("`wait()` in this kernel, or copy between operands that are not pipelined, such as those in `pl.ANY`");
            run.error(fault, dma.started, None);
        }
        if let Some(handover) = &run.options.handover {
            handover.left.get_or_init(|| Left { in_flight, uses: std::mem::take(&mut self.uses) });
        }
    }

    fn key(&self, semaphore: &View) -> Option<Semaphore> {
        let (id, bit) = place(semaphore);
        Some((*self.operands.get(&id)?, (bit / u64::from(semaphore.element_bits)) as usize))
    }

    fn signal(
        &mut self,
        site: SiteId,
        semaphore: &View,
        amount: i64,
        by_dma: bool,
        run: &Reporter,
    ) {
        let key = self.key(semaphore);
        // An operand's counts are signalled just before it is taken over, at the launch's line.
        if key.is_some() || site == run.program.call_site {
            let count = self.counts.entry(place(semaphore)).or_default();
            *count = count.saturating_add(amount);
        }
        let Some(key) = key else { return };
        // Remote DMAs land in order, so what comes later cannot stand in for them.
        let all = self.inherited.iter_mut().chain(self.started.iter_mut().map(|it| &mut it.0));
        for earlier in all.filter(|it| it.is_remote && it.semaphore == Some(key)) {
            earlier.threshold = earlier.threshold.saturating_add(amount);
        }
        let (array, uses) = (&run.arrays[semaphore.allocation], self.uses.entry(key).or_default());
        uses.name = element(&array.name, &array.index(place(semaphore).1));
        (uses.signal, uses.by_dma) = (Some(run.here(site, "")), by_dma);
    }

    /// On a chip, an array in VMEM is its own whole window, and nothing fetches it. So the DMAs in
    /// flight on it go on in the window.
    fn moves_into_window(&mut self, transfer: &Transfer, run: &Reporter) -> bool {
        let [array, window] = [transfer.source, transfer.target].map(|view| view.allocation);
        let mut has_moved = false;
        if transfer.pipeline.is_some() && run.arrays[array].bits() == run.arrays[window].bits() {
            let dmas = self.inherited.iter_mut();
            for dma in dmas.filter(|it| it.is_in_vmem && it.buffers.contains(&array.0)) {
                dma.buffers.push(window.0);
                has_moved = true;
            }
        }
        has_moved
    }

    fn start_dma(&mut self, transfer: &Transfer, run: &mut Reporter) {
        let &Transfer { site, source, target, semaphore, send_semaphore, amount, .. } = transfer;
        let starter = if transfer.pipeline.is_some() { "has the pipeline start" } else { "starts" };
        let sides = [
            (false, "reads", source, send_semaphore.unwrap_or(semaphore)),
            (true, "writes", target, semaphore),
        ];
        for semaphore in send_semaphore.into_iter().chain([semaphore]) {
            self.signal(site, semaphore, amount, true, run);
        }
        for (writes, verb, view, semaphore) in sides {
            let (action, is_remote) =
                (format!("{starter} a DMA that {verb} it"), transfer.peer.is_some());
            // It lands behind the earlier ones of its queue.
            let is_queued = |old: &InFlight| old.is_remote && old.semaphore == self.key(semaphore);
            if !(is_remote && writes && self.inherited.iter().any(is_queued)) {
                self.check(site, &action, writes, view, None, run);
            }
            let semaphore = self.key(semaphore);
            if semaphore.is_none() || self.started.len() >= MAX_IN_FLIGHT {
                continue;
            }
            let mut bits = Vec::new();
            for_each_run(view, None, |span| {
                if self.stretches < MAX_STRETCHES {
                    self.stretches += 1;
                    bits.push(span.bits.clone());
                }
            });
            bits.sort_by_key(|bits| bits.start);
            let dma = InFlight {
                started: run.here(site, &action),
                writes,
                is_remote,
                is_in_vmem: self.in_vmem.contains(&view.allocation),
                semaphore,
                threshold: amount,
                buffers: vec![view.allocation.0],
                bits: bits.into(),
                fingerprint: None,
            };
            let is_own = !self.arrays.contains(&view.allocation);
            self.started.push((dma, is_own.then(|| run.arrays[view.allocation].name.clone())));
        }
    }

    fn check(
        &self,
        site: SiteId,
        action: &str,
        writes: bool,
        view: &View,
        mask: Option<&[u32]>,
        run: &mut Reporter,
    ) {
        for old in self.inherited.iter().filter(|old| old.buffers.contains(&view.allocation.0)) {
            // A peer's signal may tell that it has received the copy, which ends the read too.
            if !old.writes && (!writes || old.is_remote && run.cores_meet()) {
                continue;
            }
            let mut first = None;
            for_each_run(view, mask, |span| {
                let next = old.bits.get(old.bits.partition_point(|it| it.end <= span.bits.start));
                let shared = next.filter(|it| it.start < span.bits.end);
                first = first.or(shared.map(|it| it.start.max(span.bits.start)));
            });
            let Some(bit) = first else { continue };
            let array = &run.arrays[view.allocation];
            let index = array.index(bit);
            let message = format!(
                "{} is used while an earlier kernel's DMA may still {} it",
                element(&array.name, &index),
                verb(old)
            );
            let fault = Fault::new(Kind::Race, message)
                .in_buffer(&array.name, Some(index))
                .with_help("`wait()` first, and use the array that the waiting kernel returns");
            return run.error(fault, run.here(site, action), Some(old.started.clone()));
        }
    }
}

fn verb(dma: &InFlight) -> &'static str {
    if dma.writes { "write" } else { "read" }
}
