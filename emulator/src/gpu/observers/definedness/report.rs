//! Puts the use of an unwritten value into words.

use tilesim_isa::gpu::{Program, Unwritten};

use super::{Mark, Reading, Source};
use crate::check::{Waiver, Waivers};
use crate::finding::{Advice, quoted};
use crate::gpu::machine::{Access, Route};
use crate::gpu::memory::{Global, global_element, shared_element};
use crate::{Actor, Finding, Kind, Party, Severity};

/// Where a value starts to matter.
#[derive(Clone, Copy)]
pub(super) enum Sink {
    Output { buffer: usize, offset: usize },
    Address,
    Branch,
}

pub(super) struct Escape {
    pub(super) mark: Mark,
    pub(super) reading: Reading,
    pub(super) by: Access,
    pub(super) sink: Sink,
}

impl Escape {
    /// `actor` names a warp of the cluster.
    pub fn finding(
        &self,
        program: &Program,
        waivers: &Waivers,
        actor: impl Fn(u32) -> Actor,
    ) -> Finding {
        let Escape { mark, reading, by, sink } = *self;
        let source = match reading.from {
            Source::Shared(at) => shared_element(program, at).0,
            Source::Tensor => "tensor memory".to_owned(),
            Source::Stack => "the thread's stack".to_owned(),
            Source::Global { buffer, .. } | Source::Discarded { buffer } => {
                program.global_buffers[buffer].name.clone()
            }
            Source::AbsentLane { .. } => String::new(),
        };
        let (mut buffer, mut index, mut severity) = (source.clone(), None, Severity::Error);
        let mut notes = vec!["on a chip, this memory holds whatever was there before".to_owned()];
        let (reached, action) = match sink {
            Sink::Output { buffer: output, offset } => {
                let output = &program.global_buffers[output];
                let element = global_element(output, offset as i64);
                (buffer, index) = (output.name.clone(), Some(element));
                if !mark.is_computed() && waivers.excuse(Waiver::CopiedUndefined) {
                    severity = Severity::Warning;
                }
                (quoted(&output.name), "stores the value")
            }
            Sink::Address => ("an address".to_owned(), "uses the value in an address"),
            Sink::Branch => ("a branch".to_owned(), "branches on the value"),
        };
        let how = if mark.is_computed() { "computed" } else { "copied" };
        let help = match (reading.from, reading.by.route) {
            (Source::Stack, _) => "`alloca` does not clear its memory: write it first",
            (Source::Discarded { .. }, _) => {
                "`discard` has dropped its value: write it again first"
            }
            (Source::Global { buffer, .. }, _) if program.address_map.heap == Some(buffer) => {
                "`malloc` and `new` do not clear their memory: write it first"
            }
            (Source::Global { buffer, offset }, _) => {
                let buffer = &program.global_buffers[buffer];
                if let Some(Unwritten { allocated_at, .. }) = &buffer.unwritten {
                    let (name, first) =
                        (quoted(&buffer.name), global_element(buffer, offset as i64));
                    let note = match reading.from.origin(program) {
                        Some(origin) => format!("element {first:?} of {name} {origin}"),
                        None => format!(
                            "{name} was allocated at {allocated_at}, and nothing has written its element {first:?} since"
                        ),
                    };
                    notes.insert(0, note);
                    Advice::UnwrittenAllocation.for_producer(program.producer)
                } else {
                    "an output does not start as zeros: write it first, or alias it to an input"
                }
            }
            (Source::Tensor, Route::TensorCore { .. }) => {
                Advice::UnwrittenAccumulator.for_producer(program.producer)
            }
            _ => Advice::UnwrittenMemory.for_producer(program.producer),
        };
        let party = |access: Access, action: &str| Party {
            site: program.sites[access.site].clone(),
            actor: actor(access.actor),
            action: action.to_owned(),
        };
        if let Source::AbsentLane { reader, source } = reading.from {
            return Finding {
                kind: Kind::Uninitialized,
                severity,
                message: format!("a value that a shuffle read from a lane which takes no part reaches {reached}"),
                at: party(reading.by, "shuffles"),
                other: Some(party(by, action)),
                buffer: index.is_some().then_some(buffer),
                index,
                notes: vec![format!(
                    "for example, lane {reader} reads lane {source}, which is outside the mask, has exited or is beyond the block"
                )],
                seed: None,
                address: None,
                help: Some(
                    "let every lane take part, with a neutral value if it has none, or drop the result where its source is missing".to_owned(),
                ),
            };
        }
        Finding {
            kind: Kind::Uninitialized,
            severity,
            message: format!(
                "a value {how} from an unwritten part of {} reaches {reached}",
                quoted(&source)
            ),
            at: party(reading.by, "reads unwritten memory"),
            other: Some(party(by, action)),
            buffer: Some(buffer),
            index,
            notes,
            seed: None,
            address: None,
            help: Some(help.to_owned()),
        }
    }
}

/// A warning for each output, of any device, that the launch leaves unwritten in part.
pub fn unwritten_outputs(program: &Program, global: &Global) -> impl Iterator<Item = Finding> {
    let outputs = program.global_buffers.iter().enumerate().filter(|it| !it.1.starts_defined);
    outputs.filter_map(|(number, buffer)| {
        let (bytes, first) = global.unwritten_bytes(number)?;
        let total: u64 = buffer.shape.iter().product();
        let count = (8 * bytes).div_ceil(buffer.element_bits.into()).min(total);
        let (site, mut actor) = (program.sites[program.site].clone(), Actor::Launch);
        if program.device.count > 1 {
            actor.place_on(program.device.owner(number));
        }
        Some(Finding {
            kind: Kind::Uninitialized,
            severity: Severity::Warning,
            message: format!(
                "{count} of the {total} elements of {} are never written",
                quoted(&buffer.name)
            ),
            at: Party { site, actor, action: String::new() },
            other: None,
            buffer: Some(buffer.name.clone()),
            index: Some(global_element(buffer, first as i64)),
            notes: vec!["on a chip, they hold whatever was there before".to_owned()],
            seed: None,
            address: None,
            help: Some("write every element, or discard these after the call".to_owned()),
        })
    })
}
