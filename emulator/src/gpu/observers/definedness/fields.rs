//! Writes of a bit-field, which read a word, replace some of its bits and write the others back.
//!
//! Memory has one mark for a byte, and none for what a launch has stored to global memory, so it
//! cannot say which bits are still unwritten. They count as defined, and the verdict says so.

use tilesim_isa::gpu::Reg;
use tilesim_isa::gpu::alu::{AluOp, IntOp};
use tilesim_isa::number::low_mask;

use super::{Definedness, Mark, Source, Taint};
use crate::gpu::events::Update;
use crate::gpu::machine::{Access, Pointer};

impl Taint {
    /// Whether it has undefined bits, and they were only moved or masked.
    fn is_copied(self) -> bool {
        self.bits != 0 && !self.mark.is_computed()
    }
}

impl Definedness<'_> {
    /// The marks of the bytes that one lane stores.
    pub(super) fn stored_marks(
        &mut self,
        by: Access,
        src: &[Reg],
        lane: usize,
        to: Pointer,
        count: usize,
    ) -> Vec<Mark> {
        let taints = &self.taints[by.actor as usize];
        let (mut marks, mut has_field) = (Vec::with_capacity(4 * src.len()), false);
        let is_global = matches!(to, Pointer::Global { .. });
        for (&reg, start) in src.iter().zip((0..count).step_by(4)) {
            let (taint, size) = (taints.get(reg, lane), (count - start).min(4));
            marks.extend(&taint.bytes::<4>()[..size]);
            if !taint.is_copied() || is_global && !self.comes_from(taint, to) {
                continue;
            }
            let bits = &taint.bits.to_le_bytes()[..size];
            for (mark, _) in marks[start..].iter_mut().zip(bits).filter(|it| is_split(*it.1)) {
                (*mark, has_field) = (Mark::DEFINED, true);
            }
            // Whole bytes are followed exactly, except in the global memory of a PTX launch.
            has_field |=
                is_global && self.program.is_ptx && bits.contains(&0) && bits.contains(&u8::MAX);
        }
        if has_field {
            self.field_write = Some(by.site);
            let is_written_back = |mark| is_global && self.comes_from(Taint::new(1, mark), to);
            marks.iter_mut().filter(|it| is_written_back(**it)).for_each(|it| *it = Mark::DEFINED);
        }
        marks
    }

    /// Whether an atomic writes a field beside unwritten bits. It then leaves no mark in memory.
    ///
    /// An `or` is not taken for one: like an `add`, it accumulates into what should have been cleared.
    pub(super) fn follow_field_update(
        &mut self,
        by: Access,
        &Update { op, lane, at, size, dst, .. }: &Update,
        [read, first, second]: [Taint; 3],
        new: Taint,
    ) -> bool {
        let result = match op {
            AluOp::Int(IntOp::And, _)
                if first.bits == 0 && new.is_copied() && new.bits != low_mask(8 * size as u32) =>
            {
                read
            }
            // The loop around it compares the word with an earlier read of the same word. Unwritten
            // bits may decide how often it goes round, but not what it writes.
            AluOp::Int(IntOp::CompareAndSwap, _)
                if self.comes_from(first, at) && !second.mark.is_computed() =>
            {
                self.taints[by.actor as usize].define_copies(first.mark, lane);
                Taint::default()
            }
            _ => return false,
        };
        dst.into_iter().for_each(|dst| self.taints[by.actor as usize].set(dst, lane, result));
        self.field_write = Some(by.site);
        true
    }

    /// Whether undefined bits are a copy of unwritten ones in the buffer that `at` points into.
    fn comes_from(&self, taint: Taint, at: Pointer) -> bool {
        taint.is_copied()
            && match (self.readings.of(taint.mark).from, at) {
                (
                    Source::Global { buffer: from, .. } | Source::Discarded { buffer: from },
                    Pointer::Global { buffer, .. },
                ) => from == buffer,
                (Source::Shared(from), Pointer::Shared(at)) => from.origin == at.origin,
                _ => false,
            }
    }
}

/// Whether a byte with these undefined bits has defined ones too.
fn is_split(bits: u8) -> bool {
    !matches!(bits, 0 | u8::MAX)
}
