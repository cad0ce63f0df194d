//! Bulk copies and reductions without a tensor map.

use std::ops::Range;

use tilesim_isa::gpu::TmaSwizzle;
use tilesim_isa::gpu::tma::{BulkCopy, Part};

use super::{Transfer, reduce};
use crate::Fault;
use crate::gpu::events::{Move, Observer};
use crate::gpu::machine::{Access, Pointer, illegal};
use crate::gpu::memory::Walk;

/// No shared memory is larger, so this only keeps a wild size from being allocated.
const MAX_COPY_BYTES: u32 = 1 << 20;

impl<O: Observer> Transfer<'_, '_, O> {
    pub(super) fn bulk_copy(&mut self, copy: &BulkCopy) -> Result<(), Fault> {
        let [dst, src] = [copy.dst, copy.src].map(|it| self.warp.registers.get(it.base, self.lane));
        let mut destinations = self.port.program.device.destinations(dst);
        destinations.try_for_each(|dst| self.bulk_copy_between(copy, dst, src))
    }

    fn bulk_copy_between(&mut self, copy: &BulkCopy, dst: u64, src: u64) -> Result<(), Fault> {
        let count = self.word(copy.bytes);
        if !count.is_multiple_of(16) || count > MAX_COPY_BYTES {
            return Err(illegal(format!(
                "a bulk copy moves a multiple of 16 bytes that fits shared memory, not {count}"
            )));
        }
        let (count, weak) = (count as usize, self.access(copy.completion.as_ref())?);
        let parts = self.parts(copy.part, count)?;
        // Bytes that are left out may lie outside the buffer, so the first of the others finds it.
        let skipped = parts.first().map_or(0, |part| part.start);
        let [to, from] = [(&copy.dst, dst), (&copy.src, src)].map(|(address, value)| {
            let first = value.wrapping_add(skipped as u64);
            let first = self.port.confined(self.warp, address, first, self.lane)?;
            first.displaced(-(skipped as i64)).aligned(16, "a bulk copy")
        });
        let (to, from) = (to?, from?);
        if count == 0 {
            return Ok(());
        }

        let reads = Access { atomic: copy.scope.is_some() && copy.reducer.is_none(), ..weak };
        self.staging.resize(count, 0);
        self.port.moved(weak, Move::StageNothing);
        for part in &parts {
            let from = from.displaced(part.start as i64);
            self.port.read(reads, from, &mut self.staging[part.clone()])?;
            self.port.moved(weak, Move::StagePart { bytes: part.clone(), from });
        }
        if let (Part::Inner { .. }, [inner]) = (copy.part, &parts[..]) {
            for bytes in [0..inner.start, inner.end..count].into_iter().filter(|it| !it.is_empty())
            {
                self.staging[bytes.clone()].fill(0);
                self.port.moved(weak, Move::StageIndeterminate { bytes, period: count, count });
            }
        }

        let writes = Access { atomic: copy.scope.is_some(), ..weak };
        // To the data's flow, only a reduction is an update.
        let moves = Access { atomic: copy.reducer.is_some(), ..weak };
        if let Some(reducer) = copy.reducer {
            reduce(self.port, writes, to, self.staging, reducer)?;
            self.port.moved(moves, Move::StagePart { bytes: 0..count, from: to });
        }
        if let (Pointer::Shared(to), Some(completion)) = (to, &copy.completion) {
            let (bytes, swizzle) = (count as u32, TmaSwizzle::NONE);
            let walk = Walk::Rows { start: to.offset, rows: 1, pitch: 0, bytes, swizzle };
            return self.deliver([writes, moves], to, &walk.footprint(), completion, bytes);
        }
        for bytes in parts {
            let to = to.displaced(bytes.start as i64);
            self.port.write(writes, to, &self.staging[bytes.clone()])?;
            self.port.moved(moves, Move::Unstage { bytes, to });
        }
        Ok(())
    }

    /// Those of `count` bytes that the copy reads.
    fn parts(&self, part: Part, count: usize) -> Result<Vec<Range<usize>>, Fault> {
        let mut parts: Vec<Range<usize>> = Vec::new();
        match part {
            Part::Whole => parts.push(0..count),
            Part::Masked(mask) => {
                let mask = self.word(mask);
                for byte in (0..count).filter(|byte| mask >> (byte % 16) & 1 == 1) {
                    match parts.last_mut() {
                        Some(last) if last.end == byte => last.end += 1,
                        _ => parts.push(byte..byte + 1),
                    }
                }
            }
            Part::Inner { left, right } => {
                let [left, right] = [left, right].map(|reg| self.word(reg) as usize);
                if left.max(right) > 15 {
                    return Err(illegal(format!(
                        "a bulk copy can ignore up to 15 bytes at each end, not {left} and {right}"
                    )));
                }
                let start = left.min(count);
                parts.push(start..count.saturating_sub(right).max(start));
            }
        }
        Ok(parts)
    }
}
