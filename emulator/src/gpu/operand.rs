//! Fetches tensor core operands from shared memory, through their descriptors.

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::SharedId;
use tilesim_isa::gpu::descriptor::{BadDescriptor, MatrixDescriptor};
use tilesim_isa::mma::{DEPTH_BYTES, Element};

use super::illegal;
use super::memory::{Footprint, Memory};
use crate::tensor_core::{Operand, Side};
use crate::{Access, Fault};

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
}

#[derive(Default)]
pub(super) struct Fetched {
    pub operand: Operand,
    footprint: Footprint,
    bytes: Vec<u8>,
}

impl Fetched {
    pub fn fetch(
        &mut self,
        memory: &mut Memory,
        access: Access,
        side: Side,
        source: &Source,
    ) -> Result<(), Fault> {
        let Source { descriptor, element, first, count, .. } = *source;
        let (width, chunk) = (element.bytes() as u32, Footprint::CHUNK as u32);
        if source.transposed {
            if count * width % chunk != 0 {
                return Err(illegal(format!(
                    "an MN-major operand needs a multiple of 16 bytes along M or N, but has {}",
                    count * width
                )));
            }
            let chunks = (first * width..(first + count) * width).step_by(Footprint::CHUNK);
            self.footprint.set(
                (0..element.depth() as u32)
                    .flat_map(|k| chunks.clone().map(move |byte| descriptor.mn_major(byte, k))),
            );
        } else {
            self.footprint.set(
                (first..first + count)
                    .flat_map(|row| [0, chunk].map(|byte| descriptor.k_major(row, byte))),
            );
        }
        let shared = memory.read_shared(access, source.block, source.origin, &self.footprint)?;
        self.footprint.gather(shared, &mut self.bytes);
        if source.transposed {
            self.operand.decode_transposed(
                side,
                element,
                source.negated,
                count as usize,
                &self.bytes,
            );
        } else {
            self.operand.decode(
                side,
                element,
                source.negated,
                self.bytes.as_chunks::<DEPTH_BYTES>().0,
            );
        }
        Ok(())
    }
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
    ) -> Result<&Operand, Fault> {
        if self.0.len() == MAX_KEPT && !self.0.contains_key(source) {
            self.0.clear();
        }
        let (fetched, version) = self.0.entry(*source).or_default();
        if version.is_some_and(|version| {
            !memory.shared_changed_since(source.block, &fetched.footprint, version)
        }) {
            memory.read_shared(access, source.block, source.origin, &fetched.footprint)?;
        } else {
            fetched.fetch(memory, access, Side::B, source)?;
            *version = Some(memory.version());
        }
        Ok(&fetched.operand)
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
