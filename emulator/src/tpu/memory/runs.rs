//! The bits that a view touches, as few stretches as possible.

use std::ops::Range;

use super::view::{Pieces, View};

/// Neighbouring lanes, or one piece of each, that are also neighbours in memory.
pub(in crate::tpu) struct Run {
    pub bits: Range<u64>,
    first_lane: usize,
    lane_bits: u64,
}

impl Run {
    /// The lanes that touch `bits`, which is a part of the run.
    pub fn lanes(&self, bits: &Range<u64>) -> Range<usize> {
        let lane = |count: u64| self.first_lane + count as usize;
        lane((bits.start - self.bits.start) / self.lane_bits)
            ..lane((bits.end - self.bits.start).div_ceil(self.lane_bits))
    }

    /// Cuts the run wherever the value for its lanes changes.
    pub fn split<'v>(
        &self,
        values: &'v [u32],
    ) -> impl Iterator<Item = (Range<u64>, u32)> + use<'v> {
        let (mut end, lane_bits) = (self.bits.start, self.lane_bits);
        values[self.lanes(&self.bits)].chunk_by(|a, b| a == b).map(move |equal| {
            let start = end;
            end += equal.len() as u64 * lane_bits;
            (start..end, equal[0])
        })
    }
}

/// Visits the lanes that `mask` enables. They must be within the view's bounds.
pub(in crate::tpu) fn for_each_run(view: &View, mask: Option<&[u32]>, mut visit: impl FnMut(&Run)) {
    if mask.is_none()
        && let Some(bits) = view.dense_bits()
    {
        if !bits.is_empty() {
            visit(&Run { bits, first_lane: 0, lane_bits: view.element_bits.into() });
        }
        return;
    }
    let pieces = view.pieces.unwrap_or(Pieces { count: 1, stride: 0 });
    let lane_bits = u64::from(view.element_bits / pieces.count);
    let (columns, stride) = (view.columns(), view.column_stride());
    let is_dense = stride == lane_bits as i64;
    let mut open: Option<Run> = None;
    for (row, start) in view.rows().enumerate() {
        let mask = mask.map(|mask| &mask[row * columns..][..columns]);
        for piece in 0..i64::from(pieces.count) {
            let mut add = |column: usize, count: usize| {
                let offset = stride.wrapping_mul(column as i64).wrapping_add(piece * pieces.stride);
                let (first, first_lane) =
                    (start.wrapping_add(offset) as u64, row * columns + column);
                let bits = first..first + count as u64 * lane_bits;
                match &mut open {
                    Some(run)
                        if run.bits.end == first && run.lanes(&run.bits).end == first_lane =>
                    {
                        run.bits.end = bits.end;
                    }
                    _ => open
                        .replace(Run { bits, first_lane, lane_bits })
                        .iter()
                        .for_each(&mut visit),
                }
            };
            match mask {
                None if is_dense => add(0, columns),
                Some(mask) if is_dense => {
                    let mut column = 0;
                    for equal in mask.chunk_by(|a, b| a == b) {
                        if equal[0] != 0 {
                            add(column, equal.len());
                        }
                        column += equal.len();
                    }
                }
                _ => (0..columns)
                    .filter(|&column| mask.is_none_or(|mask| mask[column] != 0))
                    .for_each(|column| add(column, 1)),
            }
        }
    }
    open.iter().for_each(visit);
}
