//! Follows a scalar that breaks its `pl.multiple_of` to the accesses that it places.
//!
//! The compiler relies on the promise wherever it sees the value, which is not through memory.

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Compute, Op, Ref, Size, Slot, Transform};

use super::reporter::{Reporter, Stamp};
use crate::tpu::events::{Event, Frame, Safepoint};
use crate::{Fault, Kind};

#[derive(Clone, Copy)]
struct Broken {
    by: Stamp,
    value: i32,
    multiple: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Register {
    Scalar(Slot),
    Reference(usize),
}

#[derive(Default)]
pub(super) struct Promises {
    /// The running function's number and core.
    running: (usize, u32),
    /// What the registers of each function were computed from. It is empty in a right kernel.
    broken: FxHashMap<((usize, u32), Register), Broken>,
}

impl Promises {
    #[inline(always)]
    pub fn observe(&mut self, event: Event, run: &Reporter) {
        if let Event::Called { number, .. } = event {
            self.running = (number, run.core);
        }
    }

    #[inline(always)]
    pub fn safepoint(&mut self, point: Safepoint, run: &mut Reporter) {
        match point {
            Safepoint::Before(frame)
                if !self.broken.is_empty()
                    || matches!(
                        frame.instruction.op,
                        Op::Compute { function: Compute::AssumeMultiple(_), .. }
                    ) =>
            {
                self.follow(frame, run);
            }
            Safepoint::BlockIndex { site, index_map } if !self.broken.is_empty() => {
                report(self.among(&index_map.results), site, "a block", run);
            }
            _ => {}
        }
    }

    fn follow(&mut self, frame: Frame, run: &mut Reporter) {
        let Frame { instruction, tiles, references, .. } = frame;
        let site = instruction.site;
        match &instruction.op {
            Op::Compute { result, function, operands } => {
                let broken = match (function, &operands[..]) {
                    _ if tiles[result.0].len() != 1 => None,
                    (&Compute::AssumeMultiple(multiple @ 1..), &[operand]) => {
                        let (by, value) = (run.now(site), tiles[operand.0][0] as i32);
                        let is_broken = value.unsigned_abs() % multiple != 0;
                        self.among(operands).or(is_broken.then_some(Broken { by, value, multiple }))
                    }
                    (Compute::Select, &[if_true, if_false, condition]) => {
                        self.among(&[if tiles[condition.0][0] != 0 { if_true } else { if_false }])
                    }
                    _ => self.among(operands),
                };
                self.set(Register::Scalar(*result), broken);
            }
            Op::View { result, source, transform } => {
                let mut broken = self.of(*source);
                if let Transform::Slice(ranges) = transform {
                    for &(start, size) in ranges {
                        let size = if let Size::Dynamic(size) = size { size } else { start };
                        broken = broken.or(self.among(&[start, size]));
                    }
                }
                self.set(Register::Reference(result.0), broken);
            }
            Op::Load { place, .. } | Op::Store { place, .. } => {
                report(
                    self.of(place.reference).or(self.among(&place.starts)),
                    site,
                    "an access",
                    run,
                );
            }
            Op::DmaStart(dma) if references[dma.source.0].elements() != 0 => {
                report(self.of(dma.source).or(self.of(dma.target)), site, "a DMA", run);
            }
            _ => {}
        }
        if let Op::Load { result, .. }
        | Op::Undefined { result, .. }
        | Op::GridIndex { result, .. }
        | Op::GridSize { result, .. }
        | Op::DeviceId { result }
        | Op::RandomBits { result }
        | Op::MxuPop { result, .. }
        | Op::SemaphoreRead { result, .. } = instruction.op
        {
            self.set(Register::Scalar(result), None);
        }
    }

    fn among(&self, scalars: &[Slot]) -> Option<Broken> {
        scalars
            .iter()
            .find_map(|&it| self.broken.get(&(self.running, Register::Scalar(it))))
            .copied()
    }

    fn of(&self, reference: Ref) -> Option<Broken> {
        self.broken.get(&(self.running, Register::Reference(reference.0))).copied()
    }

    fn set(&mut self, register: Register, broken: Option<Broken>) {
        match broken {
            Some(broken) => self.broken.insert((self.running, register), broken),
            None => self.broken.remove(&(self.running, register)),
        };
    }
}

/// `what` is placed at `site` by a value that is `broken`, if it is.
fn report(broken: Option<Broken>, site: SiteId, what: &str, run: &mut Reporter) {
    let Some(Broken { by, value, multiple }) = broken else { return };
    let message = format!(
        "`pl.multiple_of` promises a multiple of {multiple}, but the value is {value}, and it is an index of {what}"
    );
    let fault = Fault::new(Kind::IllegalInstruction, message)
        .with_note("the compiler relies on the promise, so a chip may reach other elements")
        .with_help("round the index, or give `pl.multiple_of` a number that does divide it");
    run.error(fault, run.party(by, "promises it"), Some(run.here(site, "relies on it")));
}
