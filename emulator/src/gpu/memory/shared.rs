//! One block's shared memory.

use std::ops::Range;

use tilesim_isa::gpu::Program;
use tilesim_isa::gpu::address::DYNAMIC_SHARED_START;

use super::{Footprint, POISON, overwrite};
use crate::check::shadow::PAGE;
use crate::finding::{Advice, quoted};
use crate::gpu::machine::SharedPointer;
use crate::{AccessKind, Fault, Kind};

const PAGE_BYTES: usize = PAGE * Footprint::CHUNK;

pub(super) struct SharedMemory {
    /// Indexed by shared address.
    bytes: Vec<u8>,
    /// The cluster's version when each page last changed.
    page_versions: Vec<u64>,
}

impl SharedMemory {
    pub fn new(dynamic_bytes: u32) -> SharedMemory {
        let size = (DYNAMIC_SHARED_START + dynamic_bytes) as usize;
        SharedMemory {
            bytes: vec![POISON; size],
            page_versions: vec![0; size.div_ceil(PAGE_BYTES)],
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn bytes_mut(&mut self, changing: Range<usize>, version: u64) -> &mut [u8] {
        self.page_versions[pages(changing)].fill(version);
        &mut self.bytes
    }

    #[inline]
    pub fn pages_mut(&mut self, changing: impl Iterator<Item = usize>, version: u64) -> &mut [u8] {
        changing.for_each(|page| self.page_versions[page] = version);
        &mut self.bytes
    }

    /// Returns whether anything changed.
    #[inline]
    pub fn write(&mut self, range: Range<usize>, bytes: &[u8], version: u64) -> bool {
        let changed = overwrite(&mut self.bytes[range.clone()], bytes);
        if changed {
            self.bytes_mut(range, version);
        }
        changed
    }

    pub fn last_write(&self, range: Range<usize>) -> u64 {
        self.page_versions[pages(range)].iter().copied().max().unwrap_or(0)
    }
}

fn pages(bytes: Range<usize>) -> Range<usize> {
    bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES)
}

#[inline]
pub(super) fn check_bounds(
    program: &Program,
    at: SharedPointer,
    count: usize,
    kind: AccessKind,
) -> Result<(), Fault> {
    let check = |name: &str, start: u32, bytes: u32| {
        let offset = i64::from(at.offset as i32) - i64::from(start);
        if offset >= 0 && offset + count as i64 <= bytes.into() {
            Ok(())
        } else {
            Err(out_of_bounds(name, bytes, offset, count, kind)
                .with_advice(Advice::SharedBounds, program.producer))
        }
    };
    if let Some(id) = at.origin {
        let buffer = &program.shared_buffers[id.0 as usize];
        check(&buffer.name, buffer.start, buffer.bytes)?;
    }
    check("the block's shared memory", DYNAMIC_SHARED_START, program.shape.shared_bytes).or_else(
        |fault| {
            // A kernel that has asked for a part of the driver's memory may use that.
            let mut reserved =
                program.shared_buffers.iter().filter(|it| it.start < DYNAMIC_SHARED_START);
            if reserved.any(|it| check(&it.name, it.start, it.bytes).is_ok()) {
                Ok(())
            } else {
                Err(fault)
            }
        },
    )
}

#[cold]
pub(super) fn out_of_bounds(
    name: &str,
    size: u32,
    offset: i64,
    count: usize,
    kind: AccessKind,
) -> Fault {
    let end = offset + count as i64;
    let message = format!(
        "a {kind} of bytes {offset}..{end} is outside {}, which has {size} bytes",
        quoted(name)
    );
    Fault::new(Kind::OutOfBounds, message).in_buffer(name, None)
}

/// The name of the buffer that has a byte, and the index of its element there.
pub(in crate::gpu) fn shared_element(
    program: &Program,
    at: SharedPointer,
) -> (String, Option<Vec<i64>>) {
    let around = || {
        program
            .shared_buffers
            .iter()
            .find(|buffer| at.offset.wrapping_sub(buffer.start) < buffer.bytes)
    };
    match at.origin.map(|id| &program.shared_buffers[id.0 as usize]).or_else(around) {
        Some(buffer) => {
            let byte = at.offset.wrapping_sub(buffer.start).into();
            (buffer.name.clone(), buffer.layout.as_ref().and_then(|layout| layout.index_at(byte)))
        }
        None => (
            "shared memory".to_owned(),
            Some(vec![i64::from(at.offset) - i64::from(DYNAMIC_SHARED_START)]),
        ),
    }
}
