//! What the units and the machine tell an observer. They know nothing else of checks or probes.

use tilesim_isa::SiteId;
use tilesim_isa::tpu::{
    Binary, Buffer, Function, Instruction, Manner, Operand, Parameter, Place, Slot,
};

use super::memory::{AllocationId, Index, Memory, View};
use crate::{AccessKind, Fault, Stop};

/// Follows a run, and never changes a result. `()` is the observer that costs nothing.
pub(super) trait Observer {
    #[inline(always)]
    fn observe(&mut self, _event: Event, _memory: &Memory) {}

    /// The only place where it may end the run.
    #[inline(always)]
    fn safepoint(&mut self, _point: Safepoint, _memory: &Memory) -> Result<(), Stop> {
        Ok(())
    }

    /// Adds what it knows of the semaphores that belong to the core that is stuck.
    fn explain_deadlock(&self, fault: Fault, _is_own: impl Fn(AllocationId) -> bool) -> Fault {
        fault
    }
}

impl Observer for () {}

/// Something that the running core has done. Only an `Overread` has a view out of bounds.
#[derive(Clone, Copy)]
pub(super) enum Event<'e> {
    /// Introduces the array in HBM behind a parameter, before any core is set up.
    Operand {
        device: u32,
        parameter: usize,
        operand: Operand,
        array: &'e View,
        name: &'e str,
    },
    /// Later events are this core's.
    Scheduled {
        core: u32,
    },
    /// The pipeline turns to this grid step.
    StepEntered(&'e [u64]),
    /// A function starts or resumes. The body is number 0, and index maps follow.
    Called {
        number: usize,
        function: &'e Function,
    },
    Allocated {
        view: &'e View,
        buffer: &'e Buffer,
    },
    /// A parameter has got its buffer, or one of its window's.
    Bound {
        parameter: &'e Parameter,
        view: &'e View,
    },
    /// Other cores may write to this allocation.
    Exposed(&'e View),
    /// A whole allocation is unwritten again.
    Poisoned(&'e View),
    /// The scope of an allocation ends. No other core reaches it.
    Released {
        site: SiteId,
        view: &'e View,
    },
    /// Another group of its `RefUnion` is about to be written.
    Displaced {
        site: SiteId,
        view: &'e View,
    },
    Loaded {
        site: SiteId,
        view: &'e View,
        result: Slot,
        manner: Manner,
    },
    /// A load has left its bounds. The lanes that are inside, if any, have just been `Loaded`.
    Overread {
        site: SiteId,
        view: &'e View,
        result: Slot,
        is_inside: &'e [bool],
        /// Whether the others are all in what `pad_ref` has added, and so merely undefined.
        is_padding: bool,
    },
    /// The mask comes as its lanes, and its slot if the kernel gave one.
    Stored {
        site: SiteId,
        view: &'e View,
        value: Slot,
        mask: Option<(Option<Slot>, &'e [u32])>,
        manner: Manner,
    },
    /// An indirect DMA is about to take its indices from here.
    Indexed {
        site: SiteId,
        list: &'e View,
    },
    /// Its views have no padding, and its target is still as it was.
    DmaStarted(&'e Transfer<'e>),
    Signalled {
        site: SiteId,
        semaphore: &'e View,
        amount: i64,
    },
    /// A wait has passed, and taken this amount.
    Awaited {
        /// Absent for the pipeline.
        site: Option<SiteId>,
        semaphore: &'e View,
        amount: i64,
    },
    CountRead {
        site: SiteId,
        semaphore: &'e View,
        count: i64,
    },
    /// These semaphores stand for an operand, and have been given its counts.
    TakenOver {
        semaphores: &'e View,
        counts: &'e View,
    },
    /// A later kernel takes over these semaphores.
    HandedOver(&'e View),
    /// A window that does not read its blocks back moves to this one.
    OutputBlockEntered {
        site: SiteId,
        array: &'e View,
        index: &'e Index,
    },
    OutputBlockLeft {
        array: &'e View,
        index: &'e Index,
    },
    /// The run ends early, with this core in a wait.
    Stuck {
        core: u32,
        site: SiteId,
        semaphore: &'e View,
    },
}

/// A moment between two operations.
#[derive(Clone, Copy)]
pub(super) enum Safepoint<'e> {
    Before(Frame<'e>),
    /// Also if the instruction has blocked or faulted.
    After(Frame<'e>),
    /// The index map that was called last, and is written at `site`, has its results.
    BlockIndex {
        site: SiteId,
        index_map: &'e Function,
    },
    /// The pipeline has dealt with the window of this line.
    Window(SiteId),
    /// The blocks of a step are in place, and the body is about to run.
    Step {
        step: &'e [u64],
        windows: &'e dyn Fn() -> Vec<Staged<'e>>,
    },
    /// Every core is done.
    End,
}

/// An instruction, with the registers of its function.
#[derive(Clone, Copy)]
pub(super) struct Frame<'e> {
    pub instruction: &'e Instruction,
    pub tiles: &'e [Vec<u32>],
    pub references: &'e [View],
    pub step: &'e [u64],
}

impl Frame<'_> {
    /// In the running core's own memory.
    pub fn locate(&self, place: &Place) -> View {
        locate(place, self.tiles, self.references)
    }
}

#[inline]
pub(super) fn locate(place: &Place, tiles: &[Vec<u32>], references: &[View]) -> View {
    let ranges = place.starts.iter().zip(&place.sizes).zip(&place.steps);
    let range =
        |((at, &size), &step): ((&Slot, _), _)| ((tiles[at.0][0] as i32).into(), size, step);
    references[place.reference.0].slice(ranges.map(range))
}

/// What a window's buffers hold at a step.
pub(super) struct Staged<'e> {
    pub buffers: Vec<AllocationId>,
    /// Which of them the body sees, and the block in that one.
    pub active: usize,
    pub block: &'e [i64],
}

/// A DMA.
#[derive(Clone, Copy)]
pub(super) struct Transfer<'e> {
    pub site: SiteId,
    pub source: &'e View,
    pub target: &'e View,
    pub semaphore: &'e View,
    pub send_semaphore: Option<&'e View>,
    /// What it adds to each semaphore.
    pub amount: i64,
    /// The core that it goes to, if the kernel named one.
    pub peer: Option<u32>,
    /// Absent if the kernel itself starts it.
    pub pipeline: Option<BlockMove<'e>>,
    /// Present for a gather or a scatter.
    pub rows: Option<Rows<'e>>,
}

#[derive(Clone, Copy)]
pub(super) struct Rows<'e> {
    /// For each row of the side that has no indices, the other side's row, unless it is ignored.
    pub indices: &'e [Option<i64>],
    /// Where they are in memory, if they are.
    pub list: Option<&'e View>,
    pub scatters: bool,
    pub add: Option<Binary>,
}

impl Transfer<'_> {
    /// Visits each source with its target: the rows that move, or else the whole.
    pub fn for_each_pair(&self, mut visit: impl FnMut(&View, &View)) {
        let Some(rows) = self.rows else { return visit(self.source, self.target) };
        for (row, index) in (0..).zip(rows.indices).filter_map(|(row, &index)| Some((row, index?)))
        {
            let [from, to] = if rows.scatters { [row, index] } else { [index, row] };
            visit(&self.source.slice([(from, 1, 1)]), &self.target.slice([(to, 1, 1)]));
        }
    }

    /// Visits what it reads or what it writes, in few parts. Each has its counterpart, if that is one region.
    pub fn for_each_region(&self, kind: AccessKind, mut visit: impl FnMut(&View, Option<&View>)) {
        let writes = kind == AccessKind::Write;
        match self.rows {
            Some(rows) if rows.scatters != writes && !rows.indices.contains(&None) => {
                visit(if writes { self.target } else { self.source }, None);
            }
            _ if writes => self.for_each_pair(|source, target| visit(target, Some(source))),
            _ => self.for_each_pair(|source, target| visit(source, Some(target))),
        }
    }

    /// How it adds to its target, if other subcores may do so at the same time.
    pub fn atomic(&self) -> Option<Binary> {
        self.rows.filter(|it| it.scatters)?.add
    }
}

/// A block on its way between a window's array and one of its buffers.
#[derive(Clone, Copy)]
pub(super) struct BlockMove<'e> {
    pub direction: Direction,
    pub window: usize,
    pub block: &'e [i64],
    pub buffer: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Fetch,
    WriteBack,
}
