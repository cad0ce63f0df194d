//! Holds each access against the earlier ones to the same bytes.

use std::ops::Range;

use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::tcgen05::{TMEM_COLUMNS, TmemAddress};

use super::{Conflict, Hazard, Order, Own, Place, Side, Stamp, Stream, Streams, Warp, own};
use crate::gpu::access::{Access, Route};
use crate::gpu::limits::warpgroup;
use crate::gpu::memory::{Footprint, SharedPointer};
use crate::shadow::{GRANULE, History, PAGE, Shadow, granules, pages, supersede};

/// A memory's number goes above these bits of a granule's.
const MEMORY_SHIFT: u32 = 40;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Memory {
    Shared(usize),
    Tensor(usize),
    Global(usize),
}

impl Memory {
    fn first_granule(self) -> u64 {
        let (Memory::Shared(index) | Memory::Tensor(index) | Memory::Global(index)) = self;
        let kind = match self {
            Memory::Shared(_) => 0,
            Memory::Tensor(_) => 1,
            Memory::Global(_) => 2,
        };
        (3 * index as u64 + kind) << MEMORY_SHIFT
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Record {
    side: Side,
    atomic: bool,
    /// Whether it is a write that left the bytes as they were.
    silent: bool,
    /// When it is over, and its warp's epoch when it was issued.
    done: Stamp,
    issued: u32,
}

/// The cells of an access, in a memory that starts at the granule `first`.
trait Cells {
    fn update(
        self,
        shadow: &mut Shadow<Record>,
        first: u64,
        access: Record,
        advance: impl FnMut(u64, u16, &mut History<Record>),
    );
}

/// The granules of [`Shadow::update`].
struct Granules<I>(I);

impl<I: Iterator<Item = (u64, u16)>> Cells for Granules<I> {
    #[inline]
    fn update(
        self,
        shadow: &mut Shadow<Record>,
        first: u64,
        access: Record,
        advance: impl FnMut(u64, u16, &mut History<Record>),
    ) {
        shadow.update(access, self.0.map(|(granule, mask)| (first + granule, mask)), advance);
    }
}

/// The parts of [`Shadow::update_pages`].
struct Pages<I>(I);

impl<I: Iterator<Item = (u64, u64, u16)>> Cells for Pages<I> {
    fn update(
        self,
        shadow: &mut Shadow<Record>,
        first: u64,
        access: Record,
        advance: impl FnMut(u64, u16, &mut History<Record>),
    ) {
        let parts =
            self.0.map(|(page, granules, mask)| (first / PAGE as u64 + page, granules, mask));
        shadow.update_pages(access, parts, advance);
    }
}

fn shared_place(at: SharedPointer) -> impl Fn(usize, usize) -> Place {
    move |granule, cell| {
        Place::Shared(SharedPointer { offset: (granule * GRANULE + cell) as u32, ..at })
    }
}

/// What is known when an access is made.
struct Judge<'a> {
    new: Record,
    memory: Memory,
    warp: &'a Warp,
    streams: &'a Streams,
    strict: bool,
    warps_per_block: u32,
}

impl Order {
    /// `changed` is `None` for a read.
    #[inline]
    pub fn shared_bytes(
        &mut self,
        access: Access,
        changed: Option<bool>,
        at: SharedPointer,
        count: usize,
    ) {
        let may_go_unawaited = matches!(access.route, Route::Counted { .. }) && !self.strict;
        if self.block_of(access.actor) != at.block && !may_go_unawaited {
            let side = Side::new(access, changed.is_some());
            let done = self.end_of(side);
            self.visits.insert((at.block, done.timeline), (done, side, at));
        }
        let place = shared_place(at);
        self.check(
            access,
            changed,
            Memory::Shared(at.block),
            Granules(granules(at.offset.into(), count)),
            place,
        );
    }

    /// `count` bytes at each of `offsets`, aligned to their size, in the warp's own block and the buffer of `at`.
    pub fn shared_scattered(
        &mut self,
        access: Access,
        changed: Option<bool>,
        at: SharedPointer,
        offsets: impl Iterator<Item = u32>,
        count: usize,
    ) {
        // Neighbouring lanes mostly share a granule. Silent writes find their twins one by one.
        let (mut merged, mut length) = ([(0, 0); 2 * LANES], 0);
        let cells = u16::MAX >> GRANULE.saturating_sub(count);
        for offset in offsets.map(|offset| offset as usize) {
            let mask = cells << (offset % GRANULE);
            for granule in (offset / GRANULE..).take(count.div_ceil(GRANULE)).map(|at| at as u64) {
                if length == 0 || merged[length - 1].0 != granule || changed == Some(false) {
                    length += 1;
                }
                merged[length - 1] = (granule, merged[length - 1].1 | mask);
            }
        }
        let cells = Granules(merged[..length].iter().copied());
        self.check(access, changed, Memory::Shared(at.block), cells, shared_place(at));
    }

    /// Whole chunks of 16 bytes, in the block and the buffer of `at`.
    pub fn shared_chunks(
        &mut self,
        access: Access,
        writes: bool,
        at: SharedPointer,
        footprint: &Footprint,
    ) {
        let place = shared_place(at);
        let parts = footprint.pages().iter().map(|&(page, chunks)| (page as u64, chunks, u16::MAX));
        self.check(access, writes.then_some(true), Memory::Shared(at.block), Pages(parts), place);
    }

    pub fn global_bytes(
        &mut self,
        access: Access,
        changed: Option<bool>,
        buffer: usize,
        bytes: Range<usize>,
    ) {
        let place = |granule, cell| Place::Global { buffer, offset: granule * GRANULE + cell };
        self.check(
            access,
            changed,
            Memory::Global(buffer),
            Granules(granules(bytes.start as u64, bytes.len())),
            place,
        );
        self.touch(access, changed, buffer, bytes);
    }

    /// A granule of tensor memory is 16 lanes of one column.
    pub fn tmem(
        &mut self,
        access: Access,
        writes: bool,
        block: usize,
        lanes: Range<u32>,
        columns: Range<u32>,
    ) {
        let width = TMEM_COLUMNS as usize;
        let place = |granule, cell| {
            Place::Tmem(TmemAddress {
                lane: (granule / width * GRANULE + cell) as u32,
                column: (granule % width) as u32,
            })
        };
        let band = |(band, mask): (u64, u16)| {
            let [start, end] =
                [columns.start, columns.end].map(|column| band * width as u64 + u64::from(column));
            pages(start..end).map(move |(page, granules)| (page, granules, mask))
        };
        let parts = granules(lanes.start.into(), lanes.len()).flat_map(band);
        self.check(access, writes.then_some(true), Memory::Tensor(block), Pages(parts), place);
    }

    /// When an access that is made now will be over.
    #[inline]
    fn end_of(&mut self, side: Side) -> Stamp {
        match Stream::of(side.warp, side.route, side.writes) {
            Some(stream) => *self.streams.open(stream),
            None => self.now(side.warp),
        }
    }

    #[inline]
    fn check(
        &mut self,
        access: Access,
        changed: Option<bool>,
        memory: Memory,
        cells: impl Cells,
        place: impl Fn(usize, usize) -> Place,
    ) {
        let (now, side) = (self.now(access.actor), Side::new(access, changed.is_some()));
        let done = self.end_of(side);
        if let Route::Bulk { lane } = access.route {
            self.warps[access.actor as usize].bulk_lanes |= 1 << lane;
        }
        let new = Record {
            side,
            atomic: access.atomic,
            silent: changed == Some(false),
            done,
            issued: now.epoch,
        };
        let (warp, streams) = (&self.warps[access.actor as usize], &self.streams);
        let judge = Judge {
            new,
            memory,
            warp,
            streams,
            strict: self.strict,
            warps_per_block: self.warps_per_block,
        };
        let (first, found) = (memory.first_granule(), &mut self.found);
        cells.update(&mut self.shadow, first, new, |granule, mask, history| {
            judge.advance(history, mask, |hazard, old, cells| {
                let place = place((granule - first) as usize, cells.trailing_zeros() as usize);
                found.add(Conflict { hazard, place, at: side, other: Some(old.side) });
            });
        });
    }
}

impl Judge<'_> {
    fn advance(
        &self,
        history: &mut History<Record>,
        mask: u16,
        mut report: impl FnMut(Hazard, &Record, u16),
    ) {
        let new = self.new;
        let cells_where = |test: &dyn Fn(&Record) -> bool| {
            history
                .iter()
                .filter(|(old, _)| old.side.writes && test(old))
                .fold(0, |all, (_, cells)| all | cells)
        };
        // Warps that run one line and write the same bytes are twins, such as those of a scalar store.
        // It does not matter which comes first, and any one of them is enough to be ordered after.
        let is_twin = new.silent
            && !new.atomic
            && cells_where(&|old| old.side.site == new.side.site && old.side.warp != new.side.warp)
                & mask
                == mask;
        for (old, cells) in history.iter().filter(|_| !is_twin) {
            let Some(hazard) = (cells & mask != 0).then(|| self.hazard(old)).flatten() else {
                continue;
            };
            let is_excusable = old.side.writes && !old.atomic && !new.side.writes;
            let excused = if is_excusable {
                cells_where(&|twin| twin.side.site == old.side.site && self.hazard(twin).is_none())
            } else {
                0
            };
            let at_risk = cells & mask & !excused;
            if at_risk != 0 {
                report(hazard, old, at_risk);
            }
        }
        let replaces_all = new.side.writes && !new.atomic && !is_twin;
        let continues = |old: &Record| {
            (old.done.timeline, old.side.writes, old.atomic)
                == (new.done.timeline, new.side.writes, new.atomic)
                && !(is_twin && old.side.warp != new.side.warp)
        };
        supersede(history, Record { silent: false, ..new }, mask, |old| {
            replaces_all || continues(old)
        });
    }

    fn hazard(&self, old: &Record) -> Option<Hazard> {
        let (new, clock) = (&self.new, &self.warp.clock);
        if !(old.side.writes || new.side.writes) || (old.atomic && new.atomic) {
            return None;
        }
        let has_reached = |which| clock.get(own(old.side.warp, which)) >= old.issued;
        if let Memory::Tensor(_) = self.memory {
            return self.tmem_hazard(old, has_reached(Own::Generic));
        }
        if !old.done.is_before(clock) {
            let committed = self.streams.open.get(&Stream::WgmmaCommitted { warp: old.side.warp });
            let is_older =
                |committed: &Stamp| clock.get(committed.timeline as usize) > old.done.epoch;
            let is_older_wgmma =
                old.side.route == Route::Wgmma && committed.is_some_and(is_older) && !self.strict;
            return Some(if is_older_wgmma { Hazard::OlderWgmma } else { Hazard::Unordered });
        }
        let crosses = old.side.route.is_in_generic_proxy()
            && !new.side.route.is_in_generic_proxy()
            && (old.side.writes || self.strict);
        let fenced =
            if let Memory::Shared(_) = self.memory { Own::SharedFenced } else { Own::GlobalFenced };
        (crosses && !has_reached(fenced)).then_some(Hazard::ProxyFence)
    }

    fn tmem_hazard(&self, old: &Record, was_issued_before: bool) -> Option<Hazard> {
        let (earlier, later) = (old.side, self.new.side);
        let is_pipelined = match (earlier.route, later.route) {
            (Route::TmemLoad, Route::TmemRelease) if !self.strict => return None,
            (Route::TensorCore { .. }, Route::TensorCore { .. }) => was_issued_before,
            _ => false,
        };
        if !is_pipelined && !old.done.is_before(&self.warp.clock) {
            let lacks_only_wait =
                was_issued_before && matches!(earlier.route, Route::TmemLoad | Route::TmemStore);
            return Some(if lacks_only_wait { Hazard::TmemWait } else { Hazard::Unordered });
        }
        let is_own = earlier.warp == later.warp
            || (!self.strict
                && warpgroup(earlier.warp, self.warps_per_block).contains(&later.warp));
        let is_release = earlier.route == Route::TmemRelease || later.route == Route::TmemRelease;
        let is_handed_over =
            self.warp.taken_over.get(own(earlier.warp, Own::HandedOver)) >= old.issued;
        (!is_own && !is_release && !is_handed_over).then_some(Hazard::TmemHandover)
    }
}
