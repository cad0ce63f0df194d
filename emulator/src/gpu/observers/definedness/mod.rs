//! Follows values that nobody wrote, and reports those that reach an output, an address or a branch.
//!
//! Memory has a [`Mark`] for each byte, and registers a [`Taint`] that is exact to the bit. A warp
//! without a tainted register pays nothing for its arithmetic. What is not followed counts as defined.

mod arithmetic;
mod fields;
mod matrices;
mod registers;
mod report;
mod shared;
mod tensor;
mod transfers;
mod transient;

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::address::{DYNAMIC_SHARED_START, GROUPS_SCRATCH};
use tilesim_isa::gpu::{Program, Reg};

use self::matrices::Lines;
use self::registers::{Taint, Taints};
pub use self::report::unwritten_outputs;
use self::report::{Escape, Sink};
use self::shared::SharedMarks;
use self::tensor::TensorMarks;
use self::transient::{Discarded, StackMarks};
use crate::Finding;
use crate::check::Waivers;
use crate::gpu::events::{Event, Extent, Move, Observer, Slot};
use crate::gpu::machine::{Access, Field, Pointer, SharedPointer, Warp, warps_per_block};
use crate::gpu::memory::{Footprint, Memory};
use crate::verdict::Evidence;

/// Bounds the memory that a cluster spends on its undefined output. Errors get as much again.
const MAX_OUTPUT_BYTES: usize = 1 << 14;

/// The state of a byte. From 2 on, it is the number of a [`Reading`] and a bit for "computed".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Mark(u8);

impl Mark {
    const DEFINED: Mark = Mark(0);
    /// Only memory has this mark: a read replaces it with its own.
    const UNWRITTEN: Mark = Mark(1);

    fn is_defined(self) -> bool {
        self == Mark::DEFINED
    }

    fn is_computed(self) -> bool {
        self.0 > 1 && self.0 & 1 != 0
    }

    fn computed(self) -> Mark {
        Mark(self.0 | u8::from(self.0 > 1))
    }

    /// The graver of the two, or else the first.
    fn or(self, other: Mark) -> Mark {
        if self.is_defined() || (other.is_computed() && !self.is_computed()) { other } else { self }
    }

    fn of_any(marks: impl IntoIterator<Item = Mark>) -> Mark {
        marks.into_iter().fold(Mark::DEFINED, Mark::or)
    }
}

#[inline]
fn all_defined(marks: &[Mark]) -> bool {
    marks.iter().fold(0, |all, mark| all | mark.0) == 0
}

/// A line that has read an undefined value.
#[derive(Clone, Copy)]
struct Reading {
    by: Access,
    from: Source,
}

#[derive(Clone, Copy)]
enum Source {
    Shared(SharedPointer),
    Tensor,
    Stack,
    Discarded {
        buffer: usize,
    },
    /// With the first unwritten byte that the line has read.
    Global {
        buffer: usize,
        offset: usize,
    },
    /// The first lane that a shuffle has had read a lane which takes no part, and that lane.
    AbsentLane {
        reader: u8,
        source: u8,
    },
}

impl Source {
    /// Where it was left unwritten, if an earlier part of a JAX program did that.
    fn origin(self, program: &Program) -> Option<&str> {
        let Source::Global { buffer, offset } = self else { return None };
        let stretches = &program.global_buffers[buffer].unwritten.as_ref()?.stretches;
        Some(&tilesim_isa::gpu::Stretch::at(stretches, offset)?.origin)
    }

    fn is_same_buffer(self, other: Source) -> bool {
        match (self, other) {
            (Source::Shared(one), Source::Shared(other)) => one.origin == other.origin,
            (Source::Global { buffer: one, .. }, Source::Global { buffer: other, .. }) => {
                one == other
            }
            _ => std::mem::discriminant(&self) == std::mem::discriminant(&other),
        }
    }
}

/// With the line of a reading that has found no mark left.
#[derive(Default)]
struct Readings(Vec<Reading>, Option<SiteId>);

impl Readings {
    /// What a byte's mark becomes when it is read. Once marks run out, it counts as defined.
    fn read(&mut self, mark: Mark, by: Access, from: Source) -> Mark {
        if mark != Mark::UNWRITTEN {
            return mark;
        }
        let known =
            self.0.iter().position(|old| old.by.site == by.site && old.from.is_same_buffer(from));
        let Ok(mark) = u8::try_from(2 * known.unwrap_or(self.0.len()) + 2) else {
            self.1 = Some(by.site);
            return Mark::DEFINED;
        };
        if known.is_none() {
            self.0.push(Reading { by, from });
        }
        Mark(mark)
    }

    fn of(&self, mark: Mark) -> Reading {
        self.0[usize::from(mark.0 / 2 - 1)]
    }
}

/// What one cluster knows of its memories and registers.
pub struct Definedness<'a> {
    program: &'a Program,
    waivers: &'a Waivers,
    /// By the block's rank.
    shared: Vec<SharedMarks>,
    tensor: Vec<TensorMarks>,
    stacks: StackMarks,
    discarded: Discarded,
    /// By the warp's number in the cluster.
    taints: Vec<Taints>,
    /// The marks of the bytes that a unit has staged, unless all are defined. Any beyond them are.
    staged: Option<Vec<Mark>>,
    /// Those of the tensor core's operands.
    a: Lines,
    b: [Lines; 4],
    readings: Readings,
    /// A line that has written a bit-field beside unwritten bits, until the verdict is told.
    field_write: Option<SiteId>,
    /// The undefined bytes stored in global memory, by buffer and offset. They may yet be overwritten.
    output: BTreeMap<(usize, usize), (Mark, Access)>,
    /// Those of them that were only copied, once the cluster has exited.
    copied: Vec<(usize, std::ops::Range<usize>)>,
    escapes: Vec<Escape>,
    seen: FxHashSet<(Mark, SiteId)>,
}

impl Observer for Definedness<'_> {
    #[inline(always)]
    fn observe(&mut self, event: &Event) {
        match *event {
            Event::Reached { warp, instruction, lanes, .. }
                if self.follows_every_instruction(warp.actor) =>
            {
                self.follow_registers(warp, instruction, lanes);
            }
            Event::Access { by, effect, ref extent, .. } if effect.writes() => {
                self.written(by, extent)
            }
            Event::Moved { by, ref data, memory } => self.moved(by, data, memory),
            Event::Deferred { atomic, operand, .. } => self.follow_deferred(atomic, operand),
            Event::ScopeEntered { block, ref shared, ref tensor } => {
                self.shared[block].forget(shared.start as usize..shared.end as usize);
                self.tensor[block].forget(tensor);
            }
            Event::TmemAllocated { block, ref columns, .. } => self.tensor[block].forget(columns),
            Event::StackAllocated { by, at, bytes, is_unwritten: false } => {
                self.define(by, at, bytes)
            }
            Event::StackAllocated { by, at: Pointer::Local { lane, offset }, bytes, .. } => self
                .stacks
                .set(by.thread(lane), offset, std::iter::repeat_n(Mark::UNWRITTEN, bytes)),
            Event::Discarded(Pointer::Global { buffer, offset }) => {
                self.discarded.add(buffer, offset as usize)
            }
            Event::ClusterExited => {
                for ((buffer, offset), (mark, by)) in std::mem::take(&mut self.output) {
                    self.leave(mark, by, buffer, offset);
                }
            }
            _ => {}
        }
    }

    #[inline]
    fn follows_every_instruction(&self, warp: u32) -> bool {
        !self.taints[warp as usize].is_empty()
    }

    fn doubt(&mut self, evidence: &mut Evidence) {
        evidence.unwritten.append(&mut self.copied);
        if let Some(site) = self.readings.1.take() {
            let site = &self.program.sites[site];
            evidence.doubt(site, |at| {
                format!("the checker has stopped following unwritten values at {at}")
            });
        }
        if let Some(site) = self.field_write.take() {
            evidence.doubt(&self.program.sites[site], |at| {
                format!(
                    "the write at {at} sets only some bits of unwritten memory, and the checker counts the other bits as written too"
                )
            });
        }
    }

    fn knows_undefined(&self, block: usize, Field { lane, column, bytes }: Field) -> bool {
        self.defined_bytes(block, lane, column)[bytes].contains(&false)
    }

    fn knows_undefined_register(&self, warp: u32, reg: Reg, lane: usize) -> bool {
        self.taints[warp as usize].get(reg, lane).bits != 0
    }

    fn record_bytes(&self) -> usize {
        let shared = self.shared.len() * self.program.shape.shared_bytes as usize;
        let output = 2 * self.output.len() * size_of::<((usize, usize), (Mark, Access))>();
        let tensor: usize = self.tensor.iter().map(TensorMarks::bytes).sum();
        let transient = self.stacks.bytes + self.discarded.bytes();
        shared + output + tensor + transient + self.taints.iter().map(Taints::bytes).sum::<usize>()
    }

    fn report(&mut self, warps: &[Warp], findings: &mut Vec<Finding>) {
        let actor = |warp: u32| warps[warp as usize].actor();
        findings
            .extend(self.escapes.drain(..).map(|it| it.finding(self.program, self.waivers, actor)));
    }
}

impl<'a> Definedness<'a> {
    pub fn new(program: &'a Program, waivers: &'a Waivers) -> Self {
        let blocks = program.shape.blocks_per_cluster() as usize;
        let shared_bytes = (DYNAMIC_SHARED_START + program.shape.shared_bytes) as usize;
        let new_block = |_| {
            // Each warp clears only its own bit of a tile's barrier, and never looks at the unused.
            let (mut marks, barriers) =
                (SharedMarks::new(shared_bytes), GROUPS_SCRATCH.start as usize);
            marks.define(barriers..barriers + 32);
            marks
        };
        Definedness {
            program,
            waivers,
            shared: (0..blocks).map(new_block).collect(),
            tensor: (0..blocks).map(|_| TensorMarks::default()).collect(),
            stacks: StackMarks::default(),
            discarded: Discarded::default(),
            taints: vec![Taints::default(); blocks * warps_per_block(&program.shape)],
            staged: None,
            a: Lines::default(),
            b: Default::default(),
            readings: Readings::default(),
            field_write: None,
            output: BTreeMap::new(),
            copied: Vec::new(),
            escapes: Vec::new(),
            seen: FxHashSet::default(),
        }
    }

    #[inline(always)]
    fn moved(&mut self, by: Access, data: &Move, memory: &Memory) {
        let warp = by.actor as usize;
        match *data {
            Move::Load { dst, lanes, from, bytes } => {
                self.follow_load(by, dst, lanes, from, bytes, memory)
            }
            Move::Store { src, lanes, to, bytes } => self.follow_store(by, src, lanes, to, bytes),
            Move::LoadRow { dst, row, layout, from } => {
                self.follow_row_load(by, dst, row, layout, from)
            }
            Move::StoreRow { src, row, layout, to } => {
                self.follow_row_store(by, src, row, layout, to)
            }
            Move::LoadRows { dst, layout, from } => self.follow_rows_load(by, dst, layout, from),
            Move::StoreRows { src, layout, to } => self.follow_rows_store(by, src, layout, to),
            Move::CopyPieces { from, to }
                if memory.has_unwritten(from.buffer) || !self.discarded.is_empty() =>
            {
                self.follow_pieces(by, from, to, memory)
            }
            Move::CopyPieces { .. } => {}
            Move::Update { update, old } => self.follow_update(by, update, old, memory),
            Move::Shuffle { dst, in_range, value, lanes, sources, strays } => {
                self.taints[warp].shuffle([dst, in_range, value], lanes, sources);
                if strays != 0 {
                    self.follow_strays(by, dst, strays, sources);
                }
            }
            Move::Combine { dst, value, lanes, groups } => {
                self.taints[warp].combine(dst, value, lanes, groups)
            }
            Move::CombineApart { dst, lane, parts } => {
                self.taints[warp].combine_apart(dst, lane, parts)
            }
            Move::StageNothing => self.staged = None,
            Move::StagePart { ref bytes, from } => self.stage_part(by, bytes, from, memory),
            Move::Restage { count, sources } => self.restage(count, sources),
            Move::StageIndeterminate { ref bytes, period, count } => {
                let staged = self.staged.get_or_insert_default();
                staged.resize(count, Mark::DEFINED);
                staged.chunks_mut(period).for_each(|it| it[bytes.clone()].fill(Mark::UNWRITTEN));
            }
            Move::StageChunks { from, footprint } => {
                self.staged = self.load_chunks(by, from, footprint)
            }
            Move::Unstage { ref bytes, to } => {
                if let Some(marks) = self.staged.take() {
                    let [start, end] = [bytes.start, bytes.end].map(|at| at.min(marks.len()));
                    self.store(by, to, &marks[start..end]);
                    self.staged = Some(marks);
                }
            }
            Move::UnstageChunks { block, footprint } => self.unstage_chunks(by, block, footprint),
            Move::UnstageToTmem { block, lanes, ref columns, narrow_bits } => {
                self.copy_to_tmem(block, lanes, columns, narrow_bits)
            }
            Move::ShiftTmem { block, ref columns } => self.tensor[block].shift(columns),
            Move::TmemTransfer { transfer, block, first, ref parts } => {
                self.follow_tmem_transfer(by, transfer, block, first, parts);
            }
            Move::SharedOperand { slot: Slot::A, source, footprint } => {
                self.a = self.shared_lines(by, source, footprint)
            }
            Move::SharedOperand { slot: Slot::B(part), source, footprint } => {
                self.b[part] = self.shared_lines(by, source, footprint);
            }
            Move::TmemOperand { block, ref lanes, ref columns } => {
                self.a = self.tmem_rows(by, block, lanes, columns)
            }
            Move::MmaSync { mma, indices, scales } => {
                self.taints[warp].mma_sync(mma, indices, scales)
            }
            Move::Wgmma { mma, accumulates, indices } => {
                self.taints[warp].wgmma(mma, [&self.a, &self.b[0]], accumulates, indices)
            }
            Move::TensorMma { mma, block, band, metadata } => {
                self.follow_tensor_mma(mma, block, band, metadata)
            }
        }
    }

    /// Every write defines its bytes. One of undefined data is followed by a [`Move`].
    #[inline(always)]
    fn written(&mut self, by: Access, extent: &Extent) {
        match *extent {
            Extent::Bytes { at, count } => self.define(by, at, count),
            Extent::Rows { .. } if self.output.is_empty() && self.discarded.is_empty() => {}
            Extent::Rows { places, .. } => places.iter().for_each(|row| {
                self.define(by, places.pointer(row.lanes.start), row.lanes.len() * places.bytes)
            }),
            Extent::Scattered { places, lanes } | Extent::MatrixRows { places, rows: lanes } => {
                self.shared[places.lowest.block].define_places(places, lanes)
            }
            Extent::Chunks { at, footprint } => {
                self.shared[at.block].define_chunks(footprint.pages())
            }
            Extent::Pieces(_) => {}
            // An MMA may keep what it finds.
            Extent::Tmem { .. } => {}
        }
    }

    #[inline]
    fn define(&mut self, by: Access, to: Pointer, count: usize) {
        if let (false, Pointer::Global { buffer, offset }) = (self.discarded.is_empty(), to) {
            self.discarded.define(buffer, offset as usize..offset as usize + count);
        }
        match to {
            Pointer::Local { lane, offset } if !self.stacks.is_empty() => {
                self.stacks.define(by.thread(lane), offset, count)
            }
            Pointer::Shared(at) => {
                self.shared[at.block].define(at.offset as usize..at.offset as usize + count)
            }
            // An atomic update keeps what it finds.
            Pointer::Global { buffer, offset } if !self.output.is_empty() && !by.atomic => {
                let bytes = (buffer, offset as usize)..(buffer, offset as usize + count);
                while let Some((&byte, _)) = self.output.range(bytes.clone()).next() {
                    self.output.remove(&byte);
                }
            }
            _ => {}
        }
    }

    #[inline]
    pub fn has_defined(&self, at: SharedPointer, count: usize) -> bool {
        self.shared[at.block].is_defined(at.offset as usize..at.offset as usize + count)
    }

    /// The marks of bytes that have just been read, unless all are defined.
    #[inline]
    fn load(&mut self, by: Access, from: Pointer, count: usize) -> Option<Vec<Mark>> {
        let at = match from {
            Pointer::Shared(at) => at,
            Pointer::Local { lane, offset } if !self.stacks.is_empty() => {
                let marks = self.stacks.get(by.thread(lane), offset, count)?.into_iter();
                return Some(
                    marks.map(|mark| self.readings.read(mark, by, Source::Stack)).collect(),
                );
            }
            _ => return None,
        };
        let (shared, bytes) =
            (&self.shared[at.block], at.offset as usize..at.offset as usize + count);
        (!shared.is_defined(bytes.clone())).then(|| {
            let marks = shared.get(bytes).iter();
            marks.map(|&mark| self.readings.read(mark, by, Source::Shared(at))).collect()
        })
    }

    /// As [`Definedness::load`], for the bytes of a footprint in its order.
    fn load_chunks(
        &mut self,
        by: Access,
        at: SharedPointer,
        footprint: &Footprint,
    ) -> Option<Vec<Mark>> {
        let shared = &mut self.shared[at.block];
        (!shared.has_defined(footprint.pages())).then(|| {
            let chunk =
                |&start: &u32| shared.get(start as usize..start as usize + Footprint::CHUNK);
            let marks = footprint.chunks().iter().flat_map(chunk);
            marks.map(|&mark| self.readings.read(mark, by, Source::Shared(at))).collect()
        })
    }

    /// Gives bytes that have just been written the marks of their data.
    fn store(&mut self, by: Access, to: Pointer, marks: &[Mark]) {
        let marks = marks.iter().map(|&mark| if by.atomic { mark.computed() } else { mark });
        match to {
            Pointer::Shared(at) => self.shared[at.block].set(at.offset as usize, marks),
            Pointer::Global { buffer, offset } => {
                for (offset, mark) in (offset as usize..).zip(marks) {
                    let room = MAX_OUTPUT_BYTES << u8::from(mark.is_computed());
                    if !mark.is_defined() && self.output.len() < room {
                        self.output.insert((buffer, offset), (mark, by));
                    }
                }
            }
            Pointer::Local { lane, offset } => self.stacks.set(by.thread(lane), offset, marks),
            Pointer::Parameters { .. } => {}
        }
    }

    /// An undefined byte stays in global memory.
    fn leave(&mut self, mark: Mark, by: Access, buffer: usize, offset: usize) {
        if !mark.is_computed() && !self.program.is_ptx {
            match self.copied.last_mut() {
                Some(last) if (last.0, last.1.end) == (buffer, offset) => last.1.end += 1,
                _ => self.copied.push((buffer, offset..offset + 1)),
            }
        }
        // To pass on what came in unwritten is no fault: the next kernel finds it unwritten too.
        if mark.is_computed() || self.readings.of(mark).from.origin(self.program).is_none() {
            self.escape(mark, by, Sink::Output { buffer, offset });
        }
    }

    fn escape(&mut self, mark: Mark, by: Access, sink: Sink) {
        if self.seen.insert((mark, by.site)) {
            self.escapes.push(Escape { mark, reading: self.readings.of(mark), by, sink });
        }
    }
}
