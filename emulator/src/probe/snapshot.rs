//! A copy of the on-chip memories at one moment.

use std::collections::BTreeSet;
use std::sync::Arc;

use ndarray::{ArrayD, Dimension, IxDyn};
use serde::Serialize;
use tilesim_isa::gpu::{ByteSet, ElementLayout, SharedBuffer};
use tilesim_isa::host_shape;
use tilesim_isa::number::{Dtype, low_mask};
use tilesim_isa::{Site, SiteId, Sites};

use crate::Tensor;

/// Those of the block or core that has stopped come first.
#[derive(Default)]
pub struct Snapshot {
    pub buffers: Vec<Buffer>,
    pub barriers: Vec<Barrier>,
}

pub struct Buffer {
    pub name: String,
    /// Such as "SMEM".
    pub space: &'static str,
    /// Such as "block (0, 0, 0)".
    pub owner: String,
    /// In the order of their addresses. Tensor memory goes lane by lane.
    pub raw: Vec<u8>,
    /// Whether the elements are the kernel's own, rather than bytes or cells.
    pub is_logical: bool,
    /// It fits `raw`, and has a type.
    pub(crate) layout: ElementLayout,
    pub(crate) defined: Stretches<bool>,
    pub(crate) writers: Stretches<Option<SiteId>>,
    pub(crate) sites: Arc<Sites>,
}

#[derive(Clone, Copy, Debug)]
pub struct Element<'a> {
    pub bits: u64,
    /// Whether it was written, with a value that owes nothing to unwritten memory.
    pub is_defined: bool,
    pub writer: Option<&'a Site>,
}

/// An mbarrier or a semaphore.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Barrier {
    pub name: String,
    pub owner: String,
    /// How many phases of an mbarrier have completed.
    pub phase: Option<u64>,
    pub pending_arrivals: Option<u32>,
    pub pending_bytes: Option<i64>,
    /// What a semaphore holds.
    pub count: Option<i64>,
}

impl Barrier {
    pub fn state(&self) -> String {
        match (self.phase, self.pending_arrivals, self.pending_bytes, self.count) {
            (Some(phase), Some(arrivals), Some(bytes), _) => {
                format!("phases completed: {phase}; pending arrivals: {arrivals}, bytes: {bytes}")
            }
            (.., count) => format!("holds {}", count.unwrap_or_default()),
        }
    }
}

/// A pipeline's buffer goes by the name of the array that it stages, as in "the staging buffer of `x`".
/// Triton's shared memory also goes by its symbol.
pub(crate) fn is_called(label: &str, name: &str) -> bool {
    label == name
        || (label, name) == (SharedBuffer::TRITONS_NAME, SharedBuffer::TRITONS_SYMBOL)
        || label.ends_with(&format!("`{name}`"))
}

impl Snapshot {
    /// The place in `buffers` of the first that has this name.
    pub fn position(&self, name: &str) -> Option<usize> {
        let exact = self.buffers.iter().position(|buffer| buffer.name == name);
        exact.or_else(|| self.buffers.iter().position(|buffer| is_called(&buffer.name, name)))
    }

    /// Says that nothing has this name, and which names there are.
    pub fn missing(&self, name: &str) -> String {
        let buffers = self.buffers.iter().map(|buffer| &*buffer.name);
        let barriers = self.barriers.iter().filter_map(|barrier| barrier.name.split('[').next());
        let names = Vec::from_iter(buffers.chain(barriers).collect::<BTreeSet<_>>());
        format!("nothing on the chip is called {name:?} at this point; the names are {names:?}")
    }
}

impl Buffer {
    /// A dense array in a GPU's global memory, unless it has no elements. Its writers are not known.
    pub fn global(
        name: &str,
        dtype: Dtype,
        shape: &[u64],
        raw: &[u8],
        unwritten: &ByteSet,
    ) -> Option<Buffer> {
        let layout = ElementLayout::dense(dtype, shape.to_vec());
        let is_defined = |at: usize| {
            unwritten.line(at - at % ByteSet::LINE_BYTES) >> (at % ByteSet::LINE_BYTES) & 1 == 0
        };
        layout.fits(raw.len() as u64).then(|| Buffer {
            name: name.to_owned(),
            space: "GMEM",
            owner: "the launch".to_owned(),
            raw: raw.to_vec(),
            is_logical: true,
            layout,
            defined: Stretches::of_bytes((0..raw.len()).map(is_defined)),
            writers: Stretches::default(),
            sites: Arc::default(),
        })
    }

    pub fn dtype(&self) -> Dtype {
        self.layout.dtype.unwrap_or(Dtype::Uint(8))
    }

    pub fn shape(&self) -> &[u64] {
        &self.layout.shape
    }

    fn dimensions(&self) -> IxDyn {
        IxDyn(&host_shape(self.shape()))
    }

    /// In row-major order.
    pub fn elements(&self) -> impl Iterator<Item = Element<'_>> {
        let (width, mut wide) = (self.dtype().bits(), Vec::new());
        ndarray::indices(self.dimensions()).into_iter().map(move |index| {
            wide.clear();
            wide.extend(index.slice().iter().map(|&at| at as u64));
            let first = self.layout.bit_of(&wide).unwrap_or_default();
            let last = first + u64::from(width) - 1;
            let bytes = self.raw.get(first as usize / 8..=last as usize / 8).unwrap_or_default();
            let word = bytes.iter().rfold(0, |word, &byte| (word << 8) | u64::from(byte));
            let writer = self.writers.at(first).or(self.writers.at(last));
            Element {
                bits: (word >> (first % 8)) & low_mask(width),
                is_defined: self.defined.at(first) && self.defined.at(last),
                writer: writer.map(|site| &self.sites[site]),
            }
        })
    }

    /// One field of each element, as an array of the buffer's shape.
    pub fn tensor(&self, dtype: Dtype, field: impl FnMut(Element) -> u64) -> Tensor {
        let bits = ArrayD::from_shape_vec(self.dimensions(), self.elements().map(field).collect());
        Tensor::from_bits(dtype, bits.expect("there is an element for each index"))
    }
}

/// A value for every bit. Each entry holds from its bit up to the next entry's.
#[derive(Default)]
pub(crate) struct Stretches<T>(Vec<(u64, T)>);

impl<T: Copy + Default + PartialEq> Stretches<T> {
    pub fn push(&mut self, first_bit: u64, value: T) {
        if self.0.last().is_none_or(|last| last.1 != value) {
            self.0.push((first_bit, value));
        }
    }

    pub fn of_bytes(values: impl Iterator<Item = T>) -> Self {
        let mut stretches = Stretches::default();
        values.zip((0..).step_by(8)).for_each(|(value, bit)| stretches.push(bit, value));
        stretches
    }

    fn at(&self, bit: u64) -> T {
        let after = self.0.partition_point(|entry| entry.0 <= bit);
        after.checked_sub(1).map(|entry| self.0[entry].1).unwrap_or_default()
    }
}
