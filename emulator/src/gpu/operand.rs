//! Fetches tensor core operands from shared memory, through their descriptors.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::SharedId;
use tilesim_isa::gpu::descriptor::{BadDescriptor, MatrixDescriptor};
use tilesim_isa::mma::{DEPTH_BYTES, Element};

use super::definedness::Lines;
use super::illegal;
use super::memory::{Footprint, Memory, Walk};
use crate::Fault;
use crate::gpu::access::Access;
use crate::tensor_core::{Operand, Side};

/// More operands than all the stages of a pipeline hold.
const MAX_KEPT: usize = 128;

/// Some rows of A, or columns of B, at one instruction's depth.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Source {
    pub block: usize,
    pub descriptor: MatrixDescriptor,
    pub origin: Option<SharedId>,
    pub element: Element,
    pub first: u32,
    pub count: u32,
    pub transposed: bool,
    pub negated: bool,
    /// Whether fp4 elements go two to a byte.
    pub packed: bool,
    /// Whether it has twice the depth, as the B of a sparse MMA does.
    pub doubled: bool,
}

#[derive(Default)]
pub(super) struct Fetched {
    pub operand: Operand,
    pub undefined: Lines,
    footprint: Arc<Footprint>,
    /// Line after line, or depth after depth if `runs` is set. fp6 and fp4 have been spread out.
    bytes: Vec<u8>,
    /// For an MN-major operand, the elements at each depth and their width.
    runs: Option<(usize, usize)>,
}

impl Fetched {
    pub fn fetch(
        &mut self,
        memory: &mut Memory,
        access: Access,
        side: Side,
        source: &Source,
    ) -> Result<(), Fault> {
        self.gather(memory, access, source)?;
        self.decode(side, source);
        Ok(())
    }

    pub fn gather(
        &mut self,
        memory: &mut Memory,
        access: Access,
        source: &Source,
    ) -> Result<(), Fault> {
        let Source { descriptor, element, first, count, .. } = *source;
        let (width, depth_bytes) =
            (element.bytes() as u32, (DEPTH_BYTES as u32) << u32::from(source.doubled));
        let walk = if source.transposed {
            if !(count * width).is_multiple_of(Footprint::CHUNK as u32) {
                return Err(Fault::unsupported(format!(
                    "an MN-major operand of {} bytes along M or N",
                    count * width
                )));
            }
            let (first_byte, bytes) = (first * width, count * width);
            Walk::MnMajor { descriptor, first_byte, bytes, depth: depth_bytes / width }
        } else {
            Walk::KMajor { descriptor, first_row: first, rows: count, bytes: depth_bytes }
        };
        self.footprint = walk.footprint();
        let shared = memory.read_shared(access, source.block, source.origin, &self.footprint)?;
        self.footprint.gather(shared, &mut self.bytes);
        self.find_undefined(memory, access, source);
        self.runs = source.transposed.then_some((count as usize, width as usize));
        if let Element::Float(format) = element
            && format.bits() < 8
            && !source.packed
        {
            self.bytes.as_chunks_mut().0.iter_mut().for_each(|chunk| spread(chunk, format.bits()));
        }
        Ok(())
    }

    fn find_undefined(&mut self, memory: &mut Memory, access: Access, source: &Source) {
        if let Some(definedness) = memory.definedness() {
            self.undefined = definedness.shared_lines(access, source, &self.footprint);
        }
    }

    /// Takes K-major bytes that come from elsewhere than shared memory.
    pub fn set_lines(&mut self, bytes: impl Iterator<Item = u8>) {
        self.bytes.clear();
        self.bytes.extend(bytes);
        self.runs = None;
    }

    pub fn decode(&mut self, side: Side, &Source { element, negated, packed, .. }: &Source) {
        match self.runs {
            Some((count, _)) => {
                self.operand.decode_transposed(side, element, negated, count, &self.bytes)
            }
            None => decode_lines(
                &mut self.operand,
                side,
                element,
                negated,
                packed,
                self.bytes.as_chunks().0,
            ),
        }
    }

    pub fn k_major_bytes(&self) -> Vec<u8> {
        let Some((count, width)) = self.runs else { return self.bytes.clone() };
        let line = |line: usize| self.bytes.chunks(width).skip(line).step_by(count).flatten();
        (0..count).flat_map(line).copied().collect()
    }
}

pub(super) fn decode_lines(
    operand: &mut Operand,
    side: Side,
    element: Element,
    negated: bool,
    packed: bool,
    lines: &[[u8; DEPTH_BYTES]],
) {
    if packed {
        operand.decode_packed(side, negated, lines)
    } else {
        operand.decode(side, element, negated, lines)
    }
}

/// Sixteen narrow elements lie at the start of each 16 bytes (9.7.16.10.4.4). Gives each a byte.
pub(super) fn spread(chunk: &mut [u8; Footprint::CHUNK], bits: u32) {
    let packed = u128::from_le_bytes(*chunk);
    *chunk =
        std::array::from_fn(|index| (packed >> (index as u32 * bits)) as u8 & ((1 << bits) - 1));
}

#[derive(Default)]
pub(super) struct Operands {
    pub a: Fetched,
    /// B, in one half per block of a pair.
    pub b: [Fetched; 2],
    pub kept_b: KeptOperands,
}

/// Every warp of a `wgmma` reads the same B, so it is decoded once while its memory is unchanged.
#[derive(Default)]
pub(super) struct KeptOperands(FxHashMap<Source, (Fetched, Option<u64>)>);

impl KeptOperands {
    pub fn fetch(
        &mut self,
        memory: &mut Memory,
        access: Access,
        source: &Source,
    ) -> Result<&Fetched, Fault> {
        if self.0.len() == MAX_KEPT && !self.0.contains_key(source) {
            self.0.clear();
        }
        let (fetched, version) = self.0.entry(*source).or_default();
        if version.is_some_and(|version| {
            !memory.shared_changed_since(source.block, &fetched.footprint, version)
        }) {
            memory.read_shared(access, source.block, source.origin, &fetched.footprint)?;
            fetched.find_undefined(memory, access, source);
        } else {
            fetched.fetch(memory, access, Side::B, source)?;
            *version = Some(memory.version());
        }
        Ok(fetched)
    }
}

impl From<BadDescriptor> for Fault {
    fn from(bad: BadDescriptor) -> Fault {
        match bad {
            BadDescriptor::Invalid(why) => illegal(why),
            BadDescriptor::Unsupported(what) => Fault::unsupported(what),
        }
    }
}
