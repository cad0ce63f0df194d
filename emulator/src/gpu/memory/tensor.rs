//! One block's tensor memory and its allocator (PTX 9.7.16.1).

use std::ops::Range;

use tilesim_isa::gpu::Program;
use tilesim_isa::gpu::tcgen05::{TMEM_COLUMNS, TMEM_LANES, TmemAddress};

use super::POISON;
use crate::gpu::machine::{Access, illegal};
use crate::{AccessKind, Fault, Kind, Party};

/// The words from one lane to the next. The padding keeps lanes out of each other's cache sets.
pub(in crate::gpu) const TMEM_STRIDE: usize = TMEM_COLUMNS as usize + 16;

/// Allocations are multiples of this.
const UNIT_COLUMNS: u32 = 32;

#[derive(Default)]
pub(super) struct TensorMemory {
    /// Empty until the first access.
    cells: Vec<u32>,
    pub allocator: Allocator,
}

impl TensorMemory {
    pub fn check_bounds(
        &self,
        kind: AccessKind,
        lanes: &Range<u32>,
        columns: &Range<u32>,
    ) -> Result<(), Fault> {
        if lanes.end > TMEM_LANES || !self.allocator.covers(columns) {
            return Err(self.outside(kind, lanes, columns).in_buffer("tensor memory", None));
        }
        Ok(())
    }

    #[cold]
    fn outside(&self, kind: AccessKind, lanes: &Range<u32>, columns: &Range<u32>) -> Fault {
        if let Some(free) = self.allocator.free_of(columns) {
            let message = format!(
                "a {kind} of columns {columns:?} of tensor memory comes after they were freed"
            );
            return Fault::new(Kind::OutOfBounds, message).with_other(free).with_help(
                "have every warp wait for its last use of tensor memory and then reach a barrier, and free the memory after that barrier",
            );
        }
        let message = format!(
            "a {kind} of lanes {lanes:?} and columns {columns:?} is outside tensor memory, where {}",
            self.allocator.holdings()
        );
        Fault::new(Kind::OutOfBounds, message)
    }

    pub fn cell(&self, lane: u32, column: u32) -> u32 {
        let cell = self.cells.get(lane as usize * TMEM_STRIDE + column as usize);
        cell.copied().unwrap_or(u32::from_ne_bytes([POISON; 4]))
    }

    pub fn cells_from(&mut self, lane: u32, column: u32) -> &mut [u32] {
        self.cells.resize(TMEM_LANES as usize * TMEM_STRIDE, u32::from_ne_bytes([POISON; 4]));
        &mut self.cells[lane as usize * TMEM_STRIDE + column as usize..]
    }
}

#[derive(Default)]
pub(in crate::gpu) struct Allocator {
    /// Ordered by column, each with the `tcgen05.alloc` that made it.
    allocations: Vec<(Range<u32>, Access)>,
    /// Whether there is one, beside which there may be no other.
    is_exclusive: bool,
    /// Who last freed each unit of columns, unless it has been allocated since.
    frees: [Option<Party>; (TMEM_COLUMNS / UNIT_COLUMNS) as usize],
    /// Who has given up the block's permit to allocate.
    pub relinquished: Option<Party>,
    /// For `alloc`, `dealloc` and `relinquish_alloc_permit`.
    pub rendezvous: [Rendezvous; 3],
}

/// A block's side of an instruction that one warp of each block of a pair executes.
#[derive(Default)]
pub(in crate::gpu) struct Rendezvous {
    /// How often the block has come to it.
    pub arrivals: u64,
    /// The warps that wait, each with the number of its arrival.
    pub waiting: Vec<(u32, u64)>,
}

fn units(columns: &Range<u32>) -> Range<usize> {
    (columns.start / UNIT_COLUMNS) as usize..columns.end.div_ceil(UNIT_COLUMNS) as usize
}

impl Allocator {
    /// The first column of the lowest gap that fits, if any does.
    pub fn allocate(&mut self, count: u32, exclusive: bool, by: Access) -> Option<u32> {
        if (exclusive || self.is_exclusive) && !self.allocations.is_empty() {
            return None;
        }
        self.is_exclusive = exclusive;
        let mut start = 0;
        for position in 0..=self.allocations.len() {
            let next = self
                .allocations
                .get(position)
                .map_or(TMEM_COLUMNS..TMEM_COLUMNS, |(columns, _)| columns.clone());
            if start + count <= next.start {
                self.allocations.insert(position, (start..start + count, by));
                self.frees[units(&(start..start + count))].fill(None);
                return Some(start);
            }
            start = next.end;
        }
        None
    }

    pub fn free(
        &mut self,
        address: u32,
        count: u32,
        exclusive: bool,
        by: Party,
    ) -> Result<(), Fault> {
        let position = self
            .allocations
            .iter()
            .position(|(columns, _)| (columns.start, columns.len()) == (address, count as usize));
        let Some(position) = position else {
            let fault = match self.free_of(&(address..address.saturating_add(count))) {
                Some(free) => illegal(format!(
                    "the {count} columns of tensor memory at {address:#x} are freed twice"
                ))
                .with_other(free),
                None => illegal(format!(
                    "no allocation of tensor memory has {count} columns at {address:#x}"
                ))
                .with_note(self.holdings()),
            };
            return Err(fault.with_help(
                "have one warp free each allocation, with the address and the size of its `tcgen05.alloc`",
            ));
        };
        if exclusive != self.is_exclusive {
            return Err(illegal(
                "`tcgen05.dealloc` must be `.exclusive` if its `tcgen05.alloc` is, and only then",
            ));
        }
        let (columns, _) = self.allocations.remove(position);
        self.frees[units(&columns)].fill(Some(by));
        Ok(())
    }

    /// Who has freed some of these columns.
    fn free_of(&self, columns: &Range<u32>) -> Option<Party> {
        let units = units(columns);
        self.frees.iter().take(units.end).skip(units.start).flatten().next().cloned()
    }

    fn holdings(&self) -> String {
        match Vec::from_iter(self.allocations.iter().map(|(columns, _)| columns)) {
            none if none.is_empty() => "the block has allocated no columns".to_owned(),
            some => format!("the block has {TMEM_LANES} lanes of the columns {some:?}"),
        }
    }

    pub(super) fn leak(&self) -> Option<(Access, Fault)> {
        let (columns, access) = self.allocations.first()?;
        let message = format!(
            "the block exits without freeing these {} columns of tensor memory",
            columns.len()
        );
        Some((*access, Fault::new(Kind::ResourceLimit, message)))
    }

    fn covers(&self, columns: &Range<u32>) -> bool {
        let reached = self
            .allocations
            .iter()
            .fold(columns.start, |at, (own, _)| if own.contains(&at) { own.end } else { at });
        reached >= columns.end
    }
}

/// The name of the buffer that has a cell, and the cell's index in it.
pub(in crate::gpu) fn tmem_element(
    program: &Program,
    at: TmemAddress,
) -> (String, Option<Vec<i64>>) {
    let TmemAddress { lane, column } = at;
    let Some(buffer) = program.tmem_buffers.iter().find(|buffer| buffer.columns.contains(&column))
    else {
        return ("tensor memory".to_owned(), Some(vec![lane.into(), column.into()]));
    };
    let cell =
        u64::from(lane) * buffer.columns.len() as u64 + u64::from(column - buffer.columns.start);
    (buffer.name.clone(), buffer.layout.as_ref().and_then(|layout| layout.index_at(4 * cell)))
}
