//! Carries marks between registers and shared or global memory.

use tilesim_isa::gpu::Reg;
use tilesim_isa::gpu::alu::AluOp;
use tilesim_isa::gpu::memory::MatrixLayout;

use super::arithmetic::propagate;
use super::{Mark, Source, Taint};
use crate::gpu::access::{Access, Route};
use crate::gpu::members;
use crate::gpu::memory::Pointer;
use crate::gpu::step::{Context, Step};

impl Context<'_> {
    /// The marks of bytes that have just been read, unless all are defined.
    #[inline]
    pub(in crate::gpu) fn marks(
        &mut self,
        by: Access,
        from: Pointer,
        count: usize,
    ) -> Option<Vec<Mark>> {
        let definedness = self.memory.definedness()?;
        let Pointer::Global { buffer, offset } = from else {
            return definedness.load(by, from, count);
        };
        let unwritten = self.memory.unwritten(buffer, offset as usize..offset as usize + count)?;
        let readings = &mut self.memory.definedness()?.readings;
        let mark = readings.read(Mark::UNWRITTEN, by, Source::Output(buffer));
        Some(unwritten.into_iter().map(|is| if is { mark } else { Mark::DEFINED }).collect())
    }

    /// Gives bytes that have just been written the marks of their data.
    pub(in crate::gpu) fn mark(&mut self, by: Access, to: Pointer, marks: Option<&[Mark]>) {
        if let (Some(definedness), Some(marks)) = (self.memory.definedness(), marks) {
            definedness.store(by, to, marks);
        }
    }
}

impl Step<'_, '_> {
    #[inline]
    pub(in crate::gpu) fn follow_load(
        &mut self,
        dst: &[Reg],
        lanes: u32,
        from: Pointer,
        bytes: u8,
    ) {
        let by = self.access(Route::Generic);
        let Some(marks) = self.marks(by, from, bytes.into()) else { return };
        for (&reg, word) in dst.iter().zip(marks.chunks(4)) {
            let taint = Taint::of_bytes(word);
            members(lanes).for_each(|lane| self.registers.taints.set(reg, lane, taint));
        }
    }

    #[inline]
    pub(in crate::gpu) fn follow_store(
        &mut self,
        src: &[Reg],
        lane: usize,
        to: Pointer,
        bytes: u8,
    ) {
        let taints = &self.registers.taints;
        if taints.is_empty() || src.iter().all(|&reg| taints.get(reg, lane).bits == 0) {
            return;
        }
        let marks = src.iter().flat_map(|&reg| taints.get(reg, lane).bytes::<4>());
        let marks: Vec<Mark> = marks.take(bytes.into()).collect();
        let by = self.access(Route::Generic);
        self.mark(by, to, Some(&marks));
    }

    /// Comes between an atomic's read and its write. Returns the taint of what it has read, and the
    /// marks of what it will write.
    pub(in crate::gpu) fn follow_atomic(
        &mut self,
        update: AluOp,
        at: Pointer,
        size: usize,
        values: [u64; 3],
        [b, c]: [Taint; 2],
    ) -> (Taint, Option<Vec<Mark>>) {
        let by = self.access(Route::Generic);
        let old = self.marks(by, at, size).map_or_else(Taint::default, |old| Taint::of_bytes(&old));
        let new = propagate(update, values, [old, b, c]);
        (old, (new.bits != 0).then(|| new.bytes::<8>()[..size].to_vec()))
    }

    #[inline]
    pub(in crate::gpu) fn follow_row_load(
        &mut self,
        dst: &[Reg],
        row: usize,
        layout: MatrixLayout,
        from: Pointer,
    ) {
        let by = self.access(Route::Generic);
        let Some(marks) = self.marks(by, from, 16) else { return };
        let taints = &mut self.registers.taints;
        for (index, mark) in marks.into_iter().enumerate() {
            let (register, lane, byte) = layout.holder(row, index);
            let mut word = taints.get(dst[register], lane).bytes::<4>();
            word[byte] = mark;
            taints.set(dst[register], lane, Taint::of_bytes(&word));
        }
    }

    #[inline]
    pub(in crate::gpu) fn follow_row_store(
        &mut self,
        src: &[Reg],
        row: usize,
        layout: MatrixLayout,
        to: Pointer,
    ) {
        if !self.registers.taints.is_empty() {
            let marks: [Mark; 16] = std::array::from_fn(|index| {
                let (register, lane, byte) = layout.holder(row, index);
                self.registers.taints.get(src[register], lane).bytes::<4>()[byte]
            });
            let by = self.access(Route::Generic);
            self.mark(by, to, Some(&marks));
        }
    }
}
