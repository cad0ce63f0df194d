//! Turns each access into a record, and has it judged for each granule that it touches.

use std::ops::Range;

use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::tcgen05::{TMEM_COLUMNS, TmemAddress};

use super::coarse::Coarse;
use super::judge::{Judge, Objection};
use super::lanes::{ALL, LaneMap};
use super::proof::Doubt;
use super::proof_words::{Lead, Role};
use super::record::{Author, Manner, Operation, Record, Strong, side_of};
use super::tensor_memory::Handover;
use super::timelines::{Own, Timeline};
use super::{Conflict, Hazard, Place, Races, Side};
use crate::check::Waiver;
use crate::check::shadow::{GRANULE, History, PAGE, Shadow, granules, pages, parts};
use crate::gpu::events::Extent;
use crate::gpu::machine::{Access, Effect, Pointer, Route, SharedPointer, Threads};
use crate::gpu::memory::{Memory, Pieces, Rows, Span};

/// A memory's number goes above these bits of a granule's.
const MEMORY_SHIFT: u32 = 40;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Space {
    Shared(usize),
    Tensor(usize),
    Global(usize),
}

impl Space {
    pub(super) fn first_granule(self) -> u64 {
        let (Space::Shared(index) | Space::Tensor(index) | Space::Global(index)) = self;
        let kind = match self {
            Space::Shared(_) => 0,
            Space::Tensor(_) => 1,
            Space::Global(_) => 2,
        };
        (3 * index as u64 + kind) << MEMORY_SHIFT
    }
}

/// The cells of an access, in a memory that starts at the granule `first`.
pub(super) trait Cells {
    fn update(
        self,
        shadow: &mut Shadow<Record>,
        first: u64,
        access: Record,
        advance: impl FnMut(u64, u16, &mut History<Record>) -> bool,
    );
}

/// The granules of [`Shadow::update`].
pub(super) struct Granules<I>(pub I);

impl<I: Iterator<Item = (u64, u16)>> Cells for Granules<I> {
    #[inline]
    fn update(
        self,
        shadow: &mut Shadow<Record>,
        first: u64,
        access: Record,
        advance: impl FnMut(u64, u16, &mut History<Record>) -> bool,
    ) {
        let mut granules = self.0.map(|(granule, mask)| (first + granule, mask));
        if access.by.manner.strong().is_none() || granules.size_hint().1 != Some(1) {
            shadow.update(access, granules, advance);
        } else if let Some(only) = granules.next() {
            shadow.update_one(access, only, advance);
        }
    }
}

/// The parts of [`Shadow::update_pages`].
pub(super) struct Pages<I>(pub I);

impl<I: Iterator<Item = (u64, u64, u16)>> Cells for Pages<I> {
    fn update(
        self,
        shadow: &mut Shadow<Record>,
        first: u64,
        access: Record,
        advance: impl FnMut(u64, u16, &mut History<Record>) -> bool,
    ) {
        let parts =
            self.0.map(|(page, granules, mask)| (first / PAGE as u64 + page, granules, mask));
        shadow.update_pages(access, parts, advance);
    }
}

/// A record that is about to be made, and the lanes that make it.
#[derive(Clone, Copy)]
pub(super) struct New {
    pub(super) record: Record,
    pub(super) lanes: u32,
}

impl Races<'_> {
    #[inline(always)]
    pub(super) fn access(&mut self, by: Access, effect: Effect, extent: &Extent, memory: &Memory) {
        // An update conflicts with all that its read would, so its write is enough.
        if by.atomic
            && !effect.writes()
            && self.current.manner.strong().is_some_and(|it| it.operation.updates())
        {
            return;
        }
        match *extent {
            Extent::Bytes { at: Pointer::Shared(at), count } => {
                self.shared_bytes(by, effect, at, count)
            }
            Extent::Bytes { at: Pointer::Global { buffer, offset }, count } => {
                if self.needs_record(by, effect, buffer, count, memory) {
                    self.global_bytes(
                        by,
                        effect,
                        buffer,
                        offset as u64..offset as u64 + count as u64,
                    );
                }
            }
            Extent::Bytes { .. } => {}
            Extent::Rows { places, changed } => {
                if self.needs_record(by.by_lanes(places.lanes), effect, places.buffer, 0, memory) {
                    self.global_rows(by, effect, places, changed);
                }
            }
            Extent::Pieces(pieces) => {
                if self.needs_record(by, effect, pieces.buffer, 0, memory) {
                    self.global_pieces(by, pieces)
                }
            }
            Extent::MatrixRows { places, rows } => self.shared_rows(by, effect, places, rows),
            Extent::Scattered { places, lanes } => self.shared_scattered(by, effect, places, lanes),
            Extent::Chunks { at, footprint } => self.shared_chunks(by, effect, at, footprint),
            Extent::Tmem { block, ref lanes, ref columns } => {
                self.tmem(by, effect, block, lanes, columns)
            }
        }
    }

    /// The allocator orders a block of the heap after its earlier lives.
    pub(super) fn forget(&mut self, &Span { buffer, ref bytes }: &Span) {
        let Some(launch) = &mut self.launch else { return };
        let first = Space::Global(buffer).first_granule() / PAGE as u64;
        for (page, granules) in
            pages((bytes.start / GRANULE) as u64..bytes.end.div_ceil(GRANULE) as u64)
        {
            launch.shadow.take_if(first + page, granules, |_, _| true);
        }
        launch.shadow.forget_transitions();
    }

    #[cold]
    pub(super) fn spill(&mut self, by: Access, row: Pointer, bytes: usize) {
        if let Pointer::Global { buffer, offset } = row {
            let place = Place::Global { buffer, offset: offset as usize + bytes - 1 };
            self.find(Hazard::Spill, place, self.side(by, true), None);
        }
    }

    #[cold]
    pub(super) fn collide(&mut self, by: Access, at: SharedPointer, lanes: [usize; 2]) {
        if self.rules.has_lanes && !self.rules.waivers.excuse(Waiver::ReplicatedStore) {
            let [first, last] =
                lanes.map(|lane| Side { lane: Some(lane as u8), ..self.side(by, true) });
            self.find(Hazard::Lanes, Place::Shared(at), last, Some(first));
        }
    }

    fn global_pieces(&mut self, by: Access, pieces: &Pieces) {
        let &Pieces { buffer, bytes, .. } = pieces;
        // Lanes that share a granule, or know different things, are judged apart.
        let is_apart = bytes < GRANULE || self.warps[by.actor as usize].threads.is_divided();
        for (first, row) in pieces.rows() {
            let count = if is_apart { bytes } else { row.len() };
            for (lane, start) in (first..).zip(row.step_by(count).map(|start| start as u64)) {
                let part = start..start + count as u64;
                self.global_bytes(by.by_run(lane, bytes), Effect::Read, buffer, part);
            }
        }
    }

    /// Notes an access to global memory, of `count` bytes if its lanes go by that.
    #[inline]
    fn needs_record(
        &mut self,
        by: Access,
        effect: Effect,
        buffer: usize,
        count: usize,
        memory: &Memory,
    ) -> bool {
        // Reads of the device's own unwritten inputs are free.
        if memory.is_own_pristine_input(buffer) {
            return false;
        }
        // The program's own buffers are never pristine, so all their reads have records.
        let given = memory.program.global_buffers.len() - memory.program.statics.len();
        if effect.writes() && buffer < given && memory.is_input(buffer) {
            self.doubts.add(Doubt::WrittenInput, by.site, by.site);
        }
        let needs_record = self.dealings.note(self.rules.trust, by, effect, buffer);
        if !needs_record {
            // Its lanes and its timeline have been busy all the same.
            self.record(by, effect, 0, count);
        }
        needs_record
    }

    /// A write is silent or not as a whole, so lanes that change nothing are recorded apart.
    fn global_rows(&mut self, by: Access, effect: Effect, rows: &Rows, changed: u32) {
        let singles = match rows.count() {
            1 => 0,
            // Lanes that know different things are judged apart.
            _ if self.warps[by.actor as usize].threads.is_divided() => ALL,
            // So are those that may have a twin for only a part of a granule.
            _ if effect.writes() && rows.bytes < GRANULE => !changed,
            _ => 0,
        };
        for row in rows.split_at((changed ^ changed << 1) | singles) {
            let (first, start) = (row.lanes.start, row.offset as u64);
            let is_silent = effect.writes() && changed >> first & 1 == 0;
            let effect = if is_silent { Effect::SilentWrite } else { effect };
            let bytes = start..start + (row.lanes.len() * rows.bytes) as u64;
            self.global_bytes(by.by_run(first, rows.bytes), effect, rows.buffer, bytes);
        }
    }

    fn global_bytes(&mut self, access: Access, effect: Effect, buffer: usize, bytes: Range<u64>) {
        let (space, count) = (Space::Global(buffer), (bytes.end - bytes.start) as usize);
        let new = self.record(access, effect, bytes.start, count);
        let place = |cell| Place::Global { buffer, offset: cell as usize };
        self.current.map = (buffer, bytes.start);
        match count > 2 * GRANULE {
            true => self.check(new, space, Pages(parts(bytes.clone())), place),
            false => self.check(new, space, Granules(granules(bytes.start, count)), place),
        }
        self.note_words(&new.record, new.lanes, space, bytes.clone());
        match &mut self.launch {
            Some(launch) => launch.note_remote(&new.record, buffer, bytes.start as usize),
            None => {
                self.log.add(side_of(&new.record), buffer, bytes.start as usize..bytes.end as usize)
            }
        }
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
        let (width, height) = (u64::from(TMEM_COLUMNS), GRANULE as u64);
        let place = |cell: u64| {
            Place::Tmem(TmemAddress {
                lane: (cell / height / width * height + cell % height) as u32,
                column: (cell / height % width) as u32,
            })
        };
        let band = |(band, mask): (u64, u16)| {
            let [start, end] =
                [columns.start, columns.end].map(|column| band * width + u64::from(column));
            pages(start..end).map(move |(page, granules)| (page, granules, mask))
        };
        let parts = granules(lanes.start.into(), lanes.len()).flat_map(band);
        let new = self.record(access, effect, 0, 0);
        let (warp, pc, time) = (access.actor, self.current.pc, new.record.by.issued);
        match access.route {
            Route::TmemLoad => self.consumed.load(warp, pc, time),
            Route::TmemStore => self.consumed.store(self.rules.program, warp, pc, time),
            _ => {}
        }
        self.check(new, Space::Tensor(block), Pages(parts), place);
    }

    /// The lanes that make an access of `count` bytes.
    #[inline]
    pub(super) fn lanes_of(&self, access: Access, count: usize) -> u32 {
        if self.rules.has_lanes { self.lanes_in(access, count) } else { ALL }
    }

    #[inline]
    fn lanes_in(&self, access: Access, count: usize) -> u32 {
        match (access.threads, access.route) {
            (Threads::Each(lanes), _) => lanes,
            (Threads::Run { first, bytes }, _) => {
                (ALL >> (LANES - count.div_ceil(bytes.into()))) << first
            }
            (Threads::Warp, Route::TensorCore { lane }) => 1 << lane,
            (Threads::Warp, _) => self.current.lanes,
        }
    }

    #[inline]
    pub(super) fn record(
        &mut self,
        access: Access,
        effect: Effect,
        start: u64,
        count: usize,
    ) -> New {
        let Access { actor, route, site, .. } = access;
        let lanes = self.lanes_of(access, count);
        let threads = &mut self.warps[actor as usize].threads;
        let issued = threads.now().time;
        let (end, is_by_lane) = match Timeline::of(actor, route, effect.writes()) {
            Some(timeline) => (self.timelines.occupy(timeline), false),
            None if route == Route::ThreadCopy => {
                (Own::Copied.at(actor, threads.copies.open()), true)
            }
            None => (Own::Generic.at(actor, issued), true),
        };
        let map = match access.threads {
            _ if !self.rules.has_lanes || !is_by_lane => LaneMap::Warp,
            Threads::Warp => LaneMap::Warp,
            Threads::Each(lanes) => LaneMap::Each(lanes),
            Threads::Run { first, bytes } => LaneMap::run(first, bytes, start),
        };
        if map != LaneMap::Warp && route != Route::ThreadCopy {
            threads.note_access(lanes, effect.writes());
        }
        if let Route::Bulk { lane } = route {
            self.warps[actor as usize].bulk_lanes |= 1 << lane;
        }
        let manner = match self.current.manner {
            Manner::Strong(_) if !access.atomic => Manner::Weak,
            Manner::Strong(strong) if strong.operation == Operation::Store && !effect.writes() => {
                Manner::Strong(Strong { operation: Operation::Load, role: Role::Used, ..strong })
            }
            Manner::Strong(strong) if self.current.is_poll => {
                let has_failed = self.current.failed != 0
                    && self.lanes_in(access, count) & !self.current.failed == 0;
                let passed = if effect == Effect::Write { Role::Taken } else { Role::Seen };
                Manner::Strong(Strong {
                    role: if has_failed { Role::Failed } else { passed },
                    ..strong
                })
            }
            manner => manner,
        };
        let by = Author {
            cluster: self.cluster,
            warp: actor as u16,
            lanes: map,
            route,
            manner,
            site,
            issued,
            is_silent: effect == Effect::SilentWrite,
            is_replicated: false,
            is_partial: false,
            has_more_lanes: false,
            lead: Lead::NOTHING,
        };
        New { record: Record { by, kind: effect.kind(), end }, lanes }
    }

    #[inline]
    pub(super) fn check(
        &mut self,
        new: New,
        space: Space,
        cells: impl Cells,
        place: impl Fn(u64) -> Place,
    ) {
        let first = space.first_granule();
        self.with_judge(new, space, |judge, shadow, _| {
            cells.update(shadow, first, new.record, |granule, mask, history| {
                judge.advance((granule - first) * GRANULE as u64, mask, history)
            })
        });
        if !self.objections.is_empty() {
            for objection in std::mem::take(&mut self.objections) {
                self.sustain(&new.record, &objection, place(objection.cell));
            }
        }
    }

    #[inline(always)]
    pub(super) fn with_judge(
        &mut self,
        New { record, lanes }: New,
        space: Space,
        update: impl FnOnce(&mut Judge, &mut Shadow<Record>, &mut [Coarse]),
    ) {
        let state = &self.warps[record.by.warp as usize];
        let shadow = match (&mut self.launch, space) {
            (Some(launch), Space::Global(_)) => &mut launch.shadow,
            _ => &mut self.shadow,
        };
        // The same record can be made by lanes that know different things.
        let is_divided = state.threads.is_divided() || state.threads.copies.has_news();
        if std::mem::replace(&mut self.last_lanes, lanes) != lanes && is_divided {
            shadow.forget_transitions();
        }
        let map_acquires = match record.by.route {
            Route::TensorMap => {
                let block = self.rules.block_of(record.by.warp());
                self.map_acquires.get(&(block, self.current.map)).map_or(&[][..], Vec::as_slice)
            }
            _ => &[],
        };
        let mut judge = Judge {
            new: record,
            lanes,
            space,
            warp: &state.threads,
            rules: self.rules,
            timelines: &self.timelines,
            patterns: &self.patterns,
            causality: &mut self.causality,
            map_acquires,
            handover: Handover { taken_over: &state.taken_over, consumed: &self.consumed },
            doubts: &mut self.doubts,
            found: &self.found,
            is_unsure: false,
            objections: &mut self.objections,
            start: 0,
            is_general: true,
            culprits: [ALL; 2],
        };
        update(&mut judge, shadow, &mut self.coarse);
        if judge.is_unsure {
            self.doubts.add(Doubt::Forgotten, record.by.site, record.by.site);
        }
    }

    #[cold]
    fn sustain(&mut self, new: &Record, objection: &Objection, place: Place) {
        let Objection { hazard, ref old, first_lanes, lanes, .. } = *objection;
        let [at, other] = [0, 1].map(|side| {
            let (record, lanes) = ([new, old][side], first_lanes[side]);
            let lane = lanes.trailing_zeros() as u8;
            let names_lane = matches!(hazard, Hazard::Lanes | Hazard::Lockstep | Hazard::OtherLane);
            Side {
                lane: Some(lane).filter(|_| names_lane && record.by.lanes != LaneMap::Warp),
                ..side_of(record)
            }
        });
        let conflict = Conflict { hazard, place, at, other: Some(other) };
        let (load, is_later) = if new.writes() { (old, false) } else { (new, true) };
        match (place, &mut self.launch) {
            (Place::Shared(cell), _) if hazard == Hazard::OverwrittenMbarrier => {
                self.overwrite_mbarrier(cell, at)
            }
            (_, Some(launch)) if old.by.cluster != self.cluster => launch.found.add(conflict),
            _ if self.rules.has_lanes && !load.writes() && load.by.route == Route::Generic => {
                self.suspects.add(conflict, is_later, lanes[usize::from(!is_later)], load.by.issued)
            }
            _ => self.found.add(conflict),
        }
    }
}
