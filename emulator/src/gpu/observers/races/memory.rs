//! Holds each access against the earlier ones to the same bytes.

use std::ops::Range;

use tilesim_isa::SiteId;
use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::tcgen05::{TMEM_COLUMNS, TmemAddress};

use super::{Conflict, Hazard, Own, Place, Races, Side, Timeline, Timelines, WarpClocks, own};
use crate::check::shadow::{GRANULE, History, PAGE, Shadow, granules, pages, supersede};
use crate::check::{self, Epoch, Waiver, Waivers};
use crate::gpu::events::Extent;
use crate::gpu::machine::{Access, Effect, Pointer, Route, SharedPointer, warpgroup};
use crate::gpu::memory::{Footprint, Memory, Scattered};

/// A memory's number goes above these bits of a granule's.
const MEMORY_SHIFT: u32 = 40;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Space {
    Shared(usize),
    Tensor(usize),
    Global(usize),
}

impl Space {
    fn first_granule(self) -> u64 {
        let (Space::Shared(index) | Space::Tensor(index) | Space::Global(index)) = self;
        let kind = match self {
            Space::Shared(_) => 0,
            Space::Tensor(_) => 1,
            Space::Global(_) => 2,
        };
        (3 * index as u64 + kind) << MEMORY_SHIFT
    }
}

pub(super) type Record = check::Record<Author>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Author {
    warp: u32,
    route: Route,
    site: SiteId,
    /// The time of its warp when it was issued.
    issued: u32,
    is_silent: bool,
}

fn side_of(record: &Record) -> Side {
    let Author { warp, route, site, .. } = record.by;
    Side { warp, route, writes: record.writes(), site }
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
    space: Space,
    warp: &'a WarpClocks,
    timelines: &'a Timelines,
    waivers: Waivers,
    warps_per_block: u32,
}

impl Races<'_> {
    #[inline(always)]
    pub(super) fn access(&mut self, by: Access, effect: Effect, extent: &Extent, memory: &Memory) {
        match *extent {
            Extent::Bytes { at: Pointer::Shared(at), count } => {
                self.shared_bytes(by, effect, at, count)
            }
            // Reads of the device's own unwritten inputs are free.
            Extent::Bytes { at: Pointer::Global { buffer, offset }, count }
                if !memory.is_own_pristine_input(buffer) =>
            {
                self.global_bytes(by, effect, buffer, offset as usize..offset as usize + count);
            }
            Extent::Bytes { .. } => {}
            Extent::Scattered { places, lanes } => self.shared_scattered(by, effect, places, lanes),
            Extent::Chunks { at, footprint } => self.shared_chunks(by, effect, at, footprint),
            Extent::Tmem { block, ref lanes, ref columns } => {
                self.tmem(by, effect, block, lanes, columns)
            }
        }
    }

    #[cold]
    pub(super) fn spill(&mut self, by: Access, row: Pointer, bytes: usize) {
        if let Pointer::Global { buffer, offset } = row {
            let place = Place::Global { buffer, offset: offset as usize + bytes - 1 };
            let at = Side::new(by, true);
            self.found.add(Conflict { hazard: Hazard::Spill, place, at, other: None });
        }
    }

    #[inline]
    fn shared_bytes(&mut self, access: Access, effect: Effect, at: SharedPointer, count: usize) {
        if self.block_of(access.actor) != at.block
            && !(matches!(access.route, Route::Counted { .. })
                && self.waivers.excuse(Waiver::ResponseToExitedBlock))
        {
            let side = Side::new(access, effect.writes());
            let end = self.end_of(side);
            self.remote_accesses.insert((at.block, end.timeline), (end, side, at));
        }
        let place = shared_place(at);
        self.check(
            access,
            effect,
            Space::Shared(at.block),
            Granules(granules(at.offset.into(), count)),
            place,
        );
    }

    fn shared_scattered(&mut self, access: Access, effect: Effect, places: &Scattered, lanes: u32) {
        let Scattered { lowest: at, bytes: count, .. } = *places;
        // Neighbouring lanes mostly share a granule. Silent writes find their twins one by one.
        let (mut merged, mut length) = ([(0, 0); 2 * LANES], 0);
        let cells = u16::MAX >> GRANULE.saturating_sub(count);
        for offset in places.offsets(lanes).map(|offset| offset as usize) {
            let mask = cells << (offset % GRANULE);
            for granule in (offset / GRANULE..).take(count.div_ceil(GRANULE)).map(|at| at as u64) {
                if length == 0 || merged[length - 1].0 != granule || effect == Effect::SilentWrite {
                    length += 1;
                }
                merged[length - 1] = (granule, merged[length - 1].1 | mask);
            }
        }
        let cells = Granules(merged[..length].iter().copied());
        self.check(access, effect, Space::Shared(at.block), cells, shared_place(at));
    }

    fn shared_chunks(
        &mut self,
        access: Access,
        effect: Effect,
        at: SharedPointer,
        footprint: &Footprint,
    ) {
        let place = shared_place(at);
        let parts = footprint.pages().iter().map(|&(page, chunks)| (page as u64, chunks, u16::MAX));
        self.check(access, effect, Space::Shared(at.block), Pages(parts), place);
    }

    fn global_bytes(&mut self, access: Access, effect: Effect, buffer: usize, bytes: Range<usize>) {
        let place = |granule, cell| Place::Global { buffer, offset: granule * GRANULE + cell };
        self.check(
            access,
            effect,
            Space::Global(buffer),
            Granules(granules(bytes.start as u64, bytes.len())),
            place,
        );
        self.pass_to_launch(access, effect, buffer, bytes);
    }

    /// A granule of tensor memory is 16 lanes of one column.
    pub(super) fn tmem(
        &mut self,
        access: Access,
        effect: Effect,
        block: usize,
        lanes: &Range<u32>,
        columns: &Range<u32>,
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
        self.check(access, effect, Space::Tensor(block), Pages(parts), place);
    }

    /// The epoch in which an access that is made now completes.
    #[inline]
    pub(super) fn end_of(&mut self, side: Side) -> Epoch {
        match Timeline::of(side.warp, side.route, side.writes) {
            Some(timeline) => self.timelines.open(timeline),
            None => self.now(side.warp),
        }
    }

    #[inline]
    fn check(
        &mut self,
        access: Access,
        effect: Effect,
        space: Space,
        cells: impl Cells,
        place: impl Fn(usize, usize) -> Place,
    ) {
        let (now, side) = (self.now(access.actor), Side::new(access, effect.writes()));
        let end = self.end_of(side);
        if let Route::Bulk { lane } = access.route {
            self.warps[access.actor as usize].bulk_lanes |= 1 << lane;
        }
        let Side { warp, route, site, .. } = side;
        let by = Author {
            warp,
            route,
            site,
            issued: now.time,
            is_silent: effect == Effect::SilentWrite,
        };
        let new = Record { by, kind: effect.kind(), is_atomic: access.atomic, end };
        let (warp, timelines) = (&self.warps[access.actor as usize], &self.timelines);
        let judge = Judge {
            new,
            space,
            warp,
            timelines,
            waivers: self.waivers,
            warps_per_block: self.warps_per_block,
        };
        let (first, found) = (space.first_granule(), &mut self.found);
        cells.update(&mut self.shadow, first, new, |granule, mask, history| {
            judge.advance(history, mask, |hazard, old, cells| {
                let place = place((granule - first) as usize, cells.trailing_zeros() as usize);
                found.add(Conflict { hazard, place, at: side, other: Some(side_of(old)) });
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
                .filter(|(old, _)| old.writes() && test(old))
                .fold(0, |all, (_, cells)| all | cells)
        };
        // Warps that run one line and write the same bytes are twins, such as those of a scalar store.
        // It does not matter which comes first, and any one of them is enough to be ordered after.
        let is_twin = new.by.is_silent
            && !new.is_atomic
            && cells_where(&|old| old.by.site == new.by.site && old.by.warp != new.by.warp) & mask
                == mask;
        for (old, cells) in history.iter().filter(|_| !is_twin) {
            let Some(hazard) = (cells & mask != 0).then(|| self.hazard(old)).flatten() else {
                continue;
            };
            let is_excusable = old.writes() && !old.is_atomic && !new.writes();
            let excused = if is_excusable {
                cells_where(&|twin| twin.by.site == old.by.site && self.hazard(twin).is_none())
            } else {
                0
            };
            let at_risk = cells & mask & !excused;
            if at_risk != 0 {
                report(hazard, old, at_risk);
            }
        }
        let replaces_all = new.writes() && !new.is_atomic && !is_twin;
        let continues = |old: &Record| {
            (old.end.timeline, old.writes(), old.is_atomic)
                == (new.end.timeline, new.writes(), new.is_atomic)
                && !(is_twin && old.by.warp != new.by.warp)
        };
        supersede(
            history,
            Record { by: Author { is_silent: false, ..new.by }, ..new },
            mask,
            |old| replaces_all || continues(old),
        );
    }

    fn hazard(&self, old: &Record) -> Option<Hazard> {
        let (new, clock) = (&self.new, &self.warp.agent.clock);
        if !old.conflicts_with(new.kind, new.is_atomic) {
            return None;
        }
        let has_reached = |which| clock.get(own(old.by.warp, which)) >= old.by.issued;
        if let Space::Tensor(_) = self.space {
            return self.tmem_hazard(old, has_reached(Own::Generic));
        }
        if !old.end.happens_before(clock) {
            let committed = self.timelines.get(Timeline::WgmmaCommitted { warp: old.by.warp });
            let is_older = |committed: Epoch| clock.get(committed.timeline as usize) > old.end.time;
            let is_older_wgmma = old.by.route == Route::Wgmma
                && committed.is_some_and(is_older)
                && self.waivers.excuse(Waiver::OlderWgmma);
            return Some(if is_older_wgmma { Hazard::OlderWgmma } else { Hazard::Unordered });
        }
        let crosses = old.by.route.is_in_generic_proxy()
            && !new.by.route.is_in_generic_proxy()
            && (old.writes() || !self.waivers.excuse(Waiver::ProxyFenceAfterRead));
        let fenced =
            if let Space::Shared(_) = self.space { Own::SharedFenced } else { Own::GlobalFenced };
        (crosses && !has_reached(fenced)).then_some(Hazard::ProxyFence)
    }

    fn tmem_hazard(&self, old: &Record, was_issued_before: bool) -> Option<Hazard> {
        let (earlier, later) = (old.by, self.new.by);
        let is_pipelined = match (earlier.route, later.route) {
            (Route::TmemLoad, Route::TmemRelease)
                if self.waivers.excuse(Waiver::DeallocUnderLoad) =>
            {
                return None;
            }
            (Route::TensorCore { .. }, Route::TensorCore { .. }) => was_issued_before,
            _ => false,
        };
        if !is_pipelined && !old.end.happens_before(&self.warp.agent.clock) {
            let lacks_only_wait =
                was_issued_before && matches!(earlier.route, Route::TmemLoad | Route::TmemStore);
            return Some(if lacks_only_wait { Hazard::TmemWait } else { Hazard::Unordered });
        }
        let is_own = earlier.warp == later.warp
            || (self.waivers.excuse(Waiver::WarpgroupTcgen05Fence)
                && warpgroup(earlier.warp, self.warps_per_block).contains(&later.warp));
        let is_release = earlier.route == Route::TmemRelease || later.route == Route::TmemRelease;
        let is_handed_over =
            self.warp.taken_over.get(own(earlier.warp, Own::HandedOver)) >= old.by.issued;
        (!is_own && !is_release && !is_handed_over).then_some(Hazard::TmemHandover)
    }
}
