//! Carries marks between registers and shared or global memory.

use std::ops::Range;

use tilesim_isa::gpu::Reg;
use tilesim_isa::gpu::memory::MatrixLayout;

use super::arithmetic::propagate;
use super::{Definedness, Mark, Source, Taint};
use crate::gpu::events::{Places, Update};
use crate::gpu::machine::{Access, Pointer, SharedPointer, members};
use crate::gpu::memory::{Deferred, Footprint, Memory, Pieces, Scattered};

/// Each of `lanes`, with the start of its bytes.
fn each_lane(places: Places, lanes: u32) -> impl Iterator<Item = (usize, Pointer)> {
    members(lanes).map(move |lane| match places {
        Places::Same(at) => (lane, at),
        Places::Rows(rows) => (lane, rows.pointer(lane)),
        Places::Scattered(it) => {
            (lane, SharedPointer { offset: it.offsets[lane], ..it.lowest }.into())
        }
    })
}

impl Definedness<'_> {
    /// The marks of bytes that have just been read, unless all are defined.
    #[inline]
    pub(super) fn marks(
        &mut self,
        by: Access,
        from: Pointer,
        count: usize,
        memory: &Memory,
    ) -> Option<Vec<Mark>> {
        let Pointer::Global { buffer, offset } = from else { return self.load(by, from, count) };
        let bytes = offset as usize..offset as usize + count;
        if !self.discarded.is_empty() && bytes.clone().any(|it| self.discarded.has(buffer, it)) {
            let mark = self.readings.read(Mark::UNWRITTEN, by, Source::Discarded { buffer });
            let of = |byte| if self.discarded.has(buffer, byte) { mark } else { Mark::DEFINED };
            return Some(bytes.map(of).collect());
        }
        let unwritten = memory.unwritten(buffer, bytes)?;
        let offset = offset as usize + unwritten.iter().position(|&is| is)?;
        let mark = self.readings.read(Mark::UNWRITTEN, by, Source::Global { buffer, offset });
        Some(unwritten.into_iter().map(|is| if is { mark } else { Mark::DEFINED }).collect())
    }

    #[inline]
    pub(super) fn stage_part(
        &mut self,
        by: Access,
        bytes: &Range<usize>,
        from: Pointer,
        memory: &Memory,
    ) {
        let Some(marks) = self.marks(by, from, bytes.len(), memory) else { return };
        let staged = self.staged.get_or_insert_default();
        staged.resize(staged.len().max(bytes.end), Mark::DEFINED);
        staged[bytes.clone()].iter_mut().zip(marks).for_each(|(old, new)| *old = old.or(new));
    }

    pub(super) fn restage(&mut self, count: usize, sources: &dyn Fn(usize) -> Range<usize>) {
        let Some(old) = &self.staged else { return };
        let mark = |at| Mark::of_any(sources(at).filter_map(|source| old.get(source).copied()));
        self.staged = Some((0..count).map(mark).collect());
    }

    #[inline]
    pub(super) fn unstage_chunks(&mut self, by: Access, block: usize, footprint: &Footprint) {
        let Some(marks) = self.staged.take() else { return };
        for (&offset, marks) in footprint.chunks().iter().zip(marks.chunks(Footprint::CHUNK)) {
            self.store(by, SharedPointer { block, offset, origin: None }.into(), marks);
        }
        self.staged = Some(marks);
    }

    #[inline(always)]
    pub(super) fn follow_load(
        &mut self,
        by: Access,
        dst: &[Reg],
        lanes: u32,
        from: Places,
        bytes: usize,
        memory: &Memory,
    ) {
        let is_defined = match from {
            Places::Same(at) => self.marks(by, at, bytes, memory).is_none(),
            Places::Rows(rows) => {
                (!memory.has_unwritten(rows.buffer) && self.discarded.is_empty())
                    || rows.iter().all(|row| {
                        let (at, count) = (rows.pointer(row.lanes.start), row.lanes.len() * bytes);
                        self.marks(by, at, count, memory).is_none()
                    })
            }
            Places::Scattered(it) => {
                let (shared, start) = (&self.shared[it.lowest.block], it.lowest.offset as usize);
                shared.is_beyond_doubt(start..start + it.span)
                    || it
                        .offsets(lanes)
                        .all(|at| shared.is_defined(at as usize..at as usize + bytes))
            }
        };
        if !is_defined {
            self.load_undefined(by, dst, each_lane(from, lanes), bytes, memory);
        }
    }

    #[cold]
    fn load_undefined(
        &mut self,
        by: Access,
        dst: &[Reg],
        from: impl Iterator<Item = (usize, Pointer)>,
        bytes: usize,
        memory: &Memory,
    ) {
        for (lane, at) in from {
            let marks = self.marks(by, at, bytes, memory).unwrap_or_default();
            for (&reg, word) in dst.iter().zip(marks.chunks(4)) {
                self.taints[by.actor as usize].set(reg, lane, Taint::of_bytes(word));
            }
        }
    }

    #[inline]
    pub(super) fn follow_store(
        &mut self,
        by: Access,
        src: &[Reg],
        lanes: u32,
        to: Places,
        bytes: usize,
    ) {
        if !self.taints[by.actor as usize].has_any(src) {
            return;
        }
        for (lane, at) in each_lane(to, lanes) {
            // It may replace what an earlier lane has stored.
            if let Places::Rows(_) = to {
                self.define(by, at, bytes);
            }
            let marks = self.stored_marks(by, src, lane, at, bytes);
            // A store that is ordered still only copies its value.
            self.store(Access { atomic: false, ..by }, at, &marks);
        }
    }

    /// A log carries no marks, so an undefined operand is the last that the checker sees of one.
    pub(super) fn follow_deferred(&mut self, &Deferred { by, lanes, .. }: &Deferred, operand: Reg) {
        let taints = &self.taints[by.actor as usize];
        if taints.has_any(&[operand]) && members(lanes).any(|it| taints.get(operand, it).bits != 0)
        {
            self.readings.1 = Some(by.site);
        }
    }

    pub(super) fn follow_update(&mut self, by: Access, update: &Update, old: u64, memory: &Memory) {
        let Update { op, lane, at, size, values: [b, c], operands, dst } = *update;
        let read =
            self.marks(by, at, size, memory).map_or_else(Taint::default, |it| Taint::of_bytes(&it));
        let taints = &self.taints[by.actor as usize];
        let [of_b, of_c] = operands.map(|words| Taint::of_words(taints, words, lane));
        let new = propagate(op, [old, b, c], [read, of_b, of_c]);
        if new.bits != 0 && self.follow_field_update(by, update, [read, of_b, of_c], new) {
            self.staged = None;
            return;
        }
        self.staged = (new.bits != 0).then(|| new.bytes::<8>().to_vec());
        dst.into_iter().for_each(|dst| self.taints[by.actor as usize].set(dst, lane, read));
    }

    #[cold]
    pub(super) fn follow_pieces(
        &mut self,
        by: Access,
        from: &Pieces,
        to: &Scattered,
        memory: &Memory,
    ) {
        for (lane, to) in each_lane(Places::Scattered(to), from.lanes) {
            let at = Pointer::Global { buffer: from.buffer, offset: from.of_lane(lane) as i64 };
            if let Some(marks) = self.marks(by, at, from.bytes, memory) {
                self.store(by, to, &marks);
            }
        }
    }

    #[inline]
    pub(super) fn follow_rows_load(
        &mut self,
        by: Access,
        dst: &[Reg],
        layout: MatrixLayout,
        from: &Scattered,
    ) {
        if !self.shared[from.lowest.block].has_defined(&from.cover(from.lanes).chunks) {
            for (row, at) in each_lane(Places::Scattered(from), from.lanes) {
                self.follow_row_load(by, dst, row, layout, at);
            }
        }
    }

    #[inline]
    pub(super) fn follow_rows_store(
        &mut self,
        by: Access,
        src: &[Reg],
        layout: MatrixLayout,
        to: &Scattered,
    ) {
        if self.taints[by.actor as usize].has_any(src) {
            for (row, at) in each_lane(Places::Scattered(to), to.lanes) {
                self.follow_row_store(by, src, row, layout, at);
            }
        }
    }

    #[inline]
    pub(super) fn follow_row_load(
        &mut self,
        by: Access,
        dst: &[Reg],
        row: usize,
        layout: MatrixLayout,
        from: Pointer,
    ) {
        let Some(marks) = self.load(by, from, 16) else { return };
        let taints = &mut self.taints[by.actor as usize];
        let bits = layout.packed_bits().unwrap_or(8) as usize;
        for index in 0..marks.len() {
            let mark = marks[index * bits / 8].or(marks[(index * bits + bits - 1) / 8]);
            let (register, lane, byte) = layout.holder(row, index);
            let mut word = taints.get(dst[register], lane).bytes::<4>();
            word[byte] = mark;
            taints.set(dst[register], lane, Taint::of_bytes(&word));
        }
    }

    #[inline]
    pub(super) fn follow_row_store(
        &mut self,
        by: Access,
        src: &[Reg],
        row: usize,
        layout: MatrixLayout,
        to: Pointer,
    ) {
        let taints = &self.taints[by.actor as usize];
        if !taints.is_empty() {
            let marks: [Mark; 16] = std::array::from_fn(|index| {
                let (register, lane, byte) = layout.holder(row, index);
                taints.get(src[register], lane).bytes::<4>()[byte]
            });
            self.store(by, to, &marks);
        }
    }
}
