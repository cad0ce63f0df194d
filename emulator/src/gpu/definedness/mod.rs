//! Follows values that nobody wrote, and reports those that reach an output, an address or a branch.
//!
//! Memory has a [`Mark`] for each byte, and registers a [`Taint`] that is exact to the bit. A warp
//! without a tainted register pays one test per instruction. What is not followed counts as defined.

mod arithmetic;
mod matrices;
mod registers;
mod report;
mod shared;
mod tensor;
mod transfers;

use std::collections::BTreeMap;
use std::ops::Range;

pub(super) use matrices::Lines;
pub(super) use registers::{Taint, Taints};
pub(super) use report::unwritten_outputs;

use self::report::{Escape, Sink};
use self::shared::SharedMarks;
use self::tensor::TensorMarks;
use super::access::Access;
use super::memory::{Footprint, Pointer, SharedPointer};

/// Bounds the memory that a cluster spends on its undefined output. Errors get as much again.
const MAX_OUTPUT_BYTES: usize = 1 << 14;

/// The state of a byte. From 2 on, it is the number of a [`Reading`] and a bit for "computed".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mark(u8);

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

/// A line that has read unwritten memory.
#[derive(Clone, Copy)]
struct Reading {
    by: Access,
    from: Source,
}

#[derive(Clone, Copy)]
enum Source {
    Shared(SharedPointer),
    Tensor,
    Output(usize),
}

impl Source {
    fn is_same_buffer(self, other: Source) -> bool {
        match (self, other) {
            (Source::Shared(one), Source::Shared(other)) => one.origin == other.origin,
            (Source::Output(one), Source::Output(other)) => one == other,
            _ => matches!((self, other), (Source::Tensor, Source::Tensor)),
        }
    }
}

#[derive(Default)]
struct Readings(Vec<Reading>);

impl Readings {
    /// What a byte's mark becomes when it is read. Once marks run out, it counts as defined.
    fn read(&mut self, mark: Mark, by: Access, from: Source) -> Mark {
        if mark != Mark::UNWRITTEN {
            return mark;
        }
        let known =
            self.0.iter().position(|old| old.by.site == by.site && old.from.is_same_buffer(from));
        let Ok(mark) = u8::try_from(2 * known.unwrap_or(self.0.len()) + 2) else {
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

/// What one cluster knows of its memories.
pub(super) struct Definedness {
    /// By the block's rank.
    shared: Vec<SharedMarks>,
    tensor: Vec<TensorMarks>,
    readings: Readings,
    /// The undefined bytes stored in global memory, by buffer and offset. They may yet be overwritten.
    output: BTreeMap<(usize, usize), (Mark, Access)>,
    found: Vec<Escape>,
    /// How many of `found` have been reported.
    reported: usize,
}

impl Definedness {
    pub fn new(blocks: usize, shared_bytes: usize) -> Definedness {
        Definedness {
            shared: (0..blocks).map(|_| SharedMarks::new(shared_bytes)).collect(),
            tensor: (0..blocks).map(|_| TensorMarks::default()).collect(),
            readings: Readings::default(),
            output: BTreeMap::new(),
            found: Vec::new(),
            reported: 0,
        }
    }

    /// Every write defines its bytes. One of undefined data is followed by [`Definedness::store`].
    #[inline]
    pub fn define(&mut self, by: Access, to: Pointer, range: Range<usize>) {
        match to {
            Pointer::Shared(at) => self.shared[at.block].define(range),
            // An atomic update keeps what it finds.
            Pointer::Global { buffer, .. } if !self.output.is_empty() && !by.atomic => {
                let bytes = (buffer, range.start)..(buffer, range.end);
                while let Some((&byte, _)) = self.output.range(bytes.clone()).next() {
                    self.output.remove(&byte);
                }
            }
            _ => {}
        }
    }

    /// Makes shared addresses and columns of tensor memory unwritten again.
    pub fn forget(&mut self, block: usize, shared: Range<u32>, tensor: Range<u32>) {
        self.shared[block].forget(shared.start as usize..shared.end as usize);
        if !tensor.is_empty() {
            self.allocate_tmem(block, tensor);
        }
    }

    pub fn define_chunks(&mut self, block: usize, footprint: &Footprint) {
        self.shared[block].define_chunks(footprint);
    }

    #[inline]
    pub fn has_defined(&self, at: SharedPointer, count: usize) -> bool {
        self.shared[at.block].is_defined(at.offset as usize..at.offset as usize + count)
    }

    /// Quicker than [`Definedness::has_defined`], but it may deny bytes that are all defined.
    #[inline]
    pub fn is_beyond_doubt(&self, at: SharedPointer, count: usize) -> bool {
        self.shared[at.block].is_beyond_doubt(at.offset as usize..at.offset as usize + count)
    }

    /// The marks of bytes that have just been read, unless all are defined.
    #[inline]
    pub fn load(&mut self, by: Access, from: Pointer, count: usize) -> Option<Vec<Mark>> {
        let Pointer::Shared(at) = from else { return None };
        let (shared, bytes) =
            (&self.shared[at.block], at.offset as usize..at.offset as usize + count);
        (!shared.is_defined(bytes.clone())).then(|| {
            let marks = shared.get(bytes).iter();
            marks.map(|&mark| self.readings.read(mark, by, Source::Shared(at))).collect()
        })
    }

    /// As [`Definedness::load`], for the bytes of a footprint in its order.
    pub fn load_chunks(
        &mut self,
        by: Access,
        at: SharedPointer,
        footprint: &Footprint,
    ) -> Option<Vec<Mark>> {
        let shared = &mut self.shared[at.block];
        (!shared.has_defined(footprint)).then(|| {
            let chunk =
                |&start: &u32| shared.get(start as usize..start as usize + Footprint::CHUNK);
            let marks = footprint.chunks().iter().flat_map(chunk);
            marks.map(|&mark| self.readings.read(mark, by, Source::Shared(at))).collect()
        })
    }

    /// Gives bytes that have just been written the marks of their data.
    pub fn store(&mut self, by: Access, to: Pointer, marks: &[Mark]) {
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
            Pointer::Local { .. } | Pointer::Parameters { .. } => {}
        }
    }

    /// Judges the outputs, once the cluster has exited.
    pub fn finish(&mut self) {
        for ((buffer, offset), (mark, by)) in std::mem::take(&mut self.output) {
            self.escape(mark, by, Sink::Output { buffer, offset });
        }
    }

    /// The findings since this was last called.
    pub fn take_escapes(&mut self) -> &[Escape] {
        let first = std::mem::replace(&mut self.reported, self.found.len());
        &self.found[first..]
    }

    fn escape(&mut self, mark: Mark, by: Access, sink: Sink) {
        if !self.found.iter().any(|old| (old.mark, old.by.site) == (mark, by.site)) {
            self.found.push(Escape { mark, reading: self.readings.of(mark), by, sink });
        }
    }
}
