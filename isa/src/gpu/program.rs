//! A lowered kernel with its launch geometry.

use std::ops::Range;

use super::{Device, ElementLayout, Instruction, Reg, Unwritten};
use crate::target::Gpu;
use crate::{Producer, SiteId, Sites, StandIns};

#[derive(Clone, Debug)]
pub struct Program {
    pub chip: &'static Gpu,
    pub device: Device,
    pub shape: Shape,
    /// A warp exits when it runs past the last one.
    pub instructions: Vec<Instruction>,
    /// How many 32-bit slots each thread has.
    pub slots: u32,
    /// Registers that hold a value from the start and are never written.
    pub constants: Vec<(Reg, u64)>,
    /// Bytes of local memory per thread.
    pub local_bytes: u32,
    /// The parts of that which have bounds of their own.
    pub local_arrays: Vec<LocalArray>,
    pub register_bounds: RegisterBounds,
    pub residency: Residency,
    /// The generic addresses of constant memory.
    pub constant_window: Range<u64>,
    /// Read-only bytes at [`super::address::PARAMETERS`], such as tensor maps.
    pub parameters: Vec<u8>,
    /// For each device of the launch, its inputs and then its outputs.
    pub global_buffers: Vec<GlobalBuffer>,
    pub address_map: super::address::AddressMap,
    /// What the last of `global_buffers` hold at the start. Those are the program's own.
    pub statics: Vec<Vec<u8>>,
    /// Whether its author deals in threads, as in CUDA and Triton, and not in Mosaic's warpgroups.
    pub is_ptx: bool,
    /// The one that the launch names, or else the one whose marks the module bears.
    pub producer: Producer,
    pub shared_buffers: Vec<SharedBuffer>,
    pub tmem_buffers: Vec<TmemBuffer>,
    pub stand_ins: StandIns,
    pub sites: Sites,
    /// Where the kernel is launched.
    pub site: SiteId,
}

/// Sizes are in the order x, y, z.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Blocks in the grid.
    pub grid: [u32; 3],
    /// Blocks in a cluster.
    pub cluster: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Bytes of shared memory per block, static and dynamic.
    pub shared_bytes: u32,
}

impl Shape {
    pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];

    pub fn threads_per_block(&self) -> u32 {
        product(self.block)
    }

    pub fn blocks_per_cluster(&self) -> u32 {
        product(self.cluster)
    }
}

/// How many blocks or threads such sizes make, at most `u32::MAX`.
pub fn product(sizes: [u32; 3]) -> u32 {
    sizes.into_iter().fold(1, u32::saturating_mul)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GlobalBuffer {
    pub name: String,
    pub element_bits: u32,
    pub shape: Vec<u64>,
    /// Whether it has contents at the start, as all but a plain output have.
    pub starts_defined: bool,
    /// The part of those contents that is no value.
    pub unwritten: Option<Unwritten>,
}

/// A part of shared memory that the kernel declared. Buffers may overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedBuffer {
    pub name: String,
    /// Its address within a block's shared memory.
    pub start: u32,
    pub bytes: u32,
    pub layout: Option<ElementLayout>,
}

impl SharedBuffer {
    /// The one array from which Triton's compiler allocates all shared memory.
    pub const TRITONS_SYMBOL: &str = "global_smem";
    /// What reports call that array, whose symbol the kernel's author has never seen.
    pub const TRITONS_NAME: &str = "the kernel's shared memory";
}

/// An array on a thread's stack. Those of calls that follow each other overlap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LocalArray {
    pub name: String,
    pub start: u32,
    pub bytes: u32,
}

/// What a kernel's directives say of the registers that its threads start with (11.4).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegisterBounds {
    /// `.maxnreg`
    pub per_thread: Option<u32>,
    /// From `.maxntid` or `.reqntid`, with `.minnctapersm`: the warps that must fit a multiprocessor.
    pub resident_warps: Option<u32>,
}

/// What a launch says of how many of its blocks the chip holds at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Residency {
    /// The driver starts all of its blocks together, or else refuses it.
    pub is_cooperative: bool,
    /// Of a thread, as `ptxas` has allocated them.
    pub registers: Option<u32>,
}

/// A part of tensor memory that the kernel has a name for. It serves only to word findings and
/// to show its contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TmemBuffer {
    pub name: String,
    pub columns: Range<u32>,
    /// As if each lane's columns followed those of the lane before.
    pub layout: Option<ElementLayout>,
}
