//! Fetches tensor core operands from shared memory, through their descriptors, and multiplies them.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::Reg;
use tilesim_isa::gpu::descriptor::BadDescriptor;
use tilesim_isa::mma::{Arithmetic, DEPTH_BYTES, Element};

use super::Port;
use crate::Fault;
use crate::gpu::events::{Event, Factors, Move, Observer, Slot};
use crate::gpu::machine::{Access, Registers, Source, illegal};
use crate::gpu::memory::{Footprint, Walk};
use crate::tensor_core::{Operand, Side, multiply_accumulate};

/// More operands than all the stages of a pipeline hold.
const MAX_KEPT: usize = 128;

#[derive(Default)]
pub struct Fetched {
    pub operand: Operand,
    footprint: Arc<Footprint>,
    /// Line after line, or depth after depth if `runs` is set. fp6 and fp4 have been spread out.
    bytes: Vec<u8>,
    /// For an MN-major operand, the elements at each depth and their width.
    runs: Option<(usize, usize)>,
}

impl Fetched {
    pub fn gather(
        &mut self,
        port: &mut Port<impl Observer>,
        access: Access,
        slot: Slot,
        source: &Source,
    ) -> Result<(), Fault> {
        let Source { descriptor, element, first, count, .. } = *source;
        let (width, depth_bytes) = (element.bytes() as u32, source.depth_bytes() as u32);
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
        self.footprint.gather(self.read(port, access, slot, source)?, &mut self.bytes);
        self.runs = source.transposed.then_some((count as usize, width as usize));
        if let Element::Float(format) = element
            && format.bits() < 8
            && !source.packed
        {
            self.bytes.as_chunks_mut().0.iter_mut().for_each(|chunk| spread(chunk, format.bits()));
        }
        Ok(())
    }

    fn read<'p>(
        &self,
        port: &'p mut Port<impl Observer>,
        by: Access,
        slot: Slot,
        source: &Source,
    ) -> Result<&'p [u8], Fault> {
        port.read_shared(by, source.block, source.origin, &self.footprint)?;
        port.moved(by, Move::SharedOperand { slot, source, footprint: &self.footprint });
        Ok(port.cluster().shared_bytes(source.block))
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

/// Adds the product of `factors` to `d`.
#[inline]
pub fn accumulate(
    observer: &mut impl Observer,
    arithmetic: Arithmetic,
    factors @ [a, b]: [&Operand; 2],
    d: &mut [u32],
    row_stride: usize,
) {
    observer.observe(&Event::Accumulating { d });
    multiply_accumulate(arithmetic, a, b, d, row_stride);
    let factors = Factors::Decoded(factors);
    observer.observe(&Event::Accumulated { arithmetic, factors, d, row_stride });
}

/// The rows of A or the columns of B that are in `regs`. Four lanes have adjacent words of a line.
#[inline(always)]
pub fn lines<const LINES: usize, const BYTES: usize>(
    registers: &Registers,
    regs: &[Reg],
    position: impl Fn(usize, usize) -> (usize, usize),
) -> [[u8; BYTES]; LINES] {
    let mut lines = [[0; BYTES]; LINES];
    for (index, &reg) in regs.iter().enumerate() {
        for (quad, words) in registers.words(reg).as_chunks::<4>().0.iter().enumerate() {
            let (line, place) = position(4 * quad, index);
            lines[line][4 * place..][..16]
                .copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
        }
    }
    lines
}

pub fn decode_lines(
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
pub fn spread(chunk: &mut [u8; Footprint::CHUNK], bits: u32) {
    let packed = u128::from_le_bytes(*chunk);
    *chunk =
        std::array::from_fn(|index| (packed >> (index as u32 * bits)) as u8 & ((1 << bits) - 1));
}

#[derive(Default)]
pub struct Operands {
    pub a: Fetched,
    /// B, in a half for each block of a pair, or in the halves or quarters of `.ws`.
    pub b: [Fetched; 4],
    pub kept_b: KeptOperands,
}

/// Every warp of a `wgmma` reads the same B, so it is decoded once while its memory is unchanged.
#[derive(Default)]
pub struct KeptOperands(FxHashMap<Source, (Fetched, Option<u64>)>);

impl KeptOperands {
    pub fn fetch(
        &mut self,
        port: &mut Port<impl Observer>,
        access: Access,
        source: &Source,
    ) -> Result<&Fetched, Fault> {
        if self.0.len() == MAX_KEPT && !self.0.contains_key(source) {
            self.0.clear();
        }
        let (fetched, version) = self.0.entry(*source).or_default();
        if version.is_some_and(|version| {
            !port.shared_changed_since(source.block, &fetched.footprint, version)
        }) {
            fetched.read(port, access, Slot::B(0), source)?;
        } else {
            fetched.gather(port, access, Slot::B(0), source)?;
            fetched.decode(Side::B, source);
            *version = Some(port.cluster().version());
        }
        Ok(fetched)
    }
}

impl From<BadDescriptor> for Fault {
    fn from(bad: BadDescriptor) -> Fault {
        match bad {
            BadDescriptor::Invalid(why) => illegal(why),
            BadDescriptor::Reserved { descriptor, bits } => {
                let set = Vec::from_iter((0..u64::BITS).filter(|bit| bits >> bit & 1 != 0));
                illegal(format!("{descriptor} sets the reserved bits {set:?}, which must be zero"))
                    .with_help("build the descriptor from zero, and mask each field to its width")
            }
            BadDescriptor::Unsupported(what) => Fault::unsupported(what),
        }
    }
}
