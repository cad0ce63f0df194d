//! Address operands, and tilesim's map of the generic address space.
//!
//! Every buffer lies in the middle of a region of its own, so that a stray index never lands in
//! another buffer, and addresses are known before the launch.

use super::{Reg, SharedId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// Global, constant and parameter addresses are generic ones too.
    Generic,
    /// `shared::cta` or `shared::cluster`: the rank of the block, then 24 bits of offset.
    Shared,
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub space: Space,
    pub base: Reg,
    /// The shared buffer that the address was derived from, and must stay inside.
    pub origin: Option<SharedId>,
}

const REGION_BITS: u32 = 40;
const HALF_REGION: u64 = 1 << (REGION_BITS - 1);
const FIRST_BUFFER_REGION: u64 = 4;

/// The generic address of shared address 0.
pub const SHARED_WINDOW: u64 = 1 << REGION_BITS;
/// The generic address of local address 0.
pub const LOCAL_WINDOW: u64 = 2 << REGION_BITS;
pub const PARAMETERS: u64 = (3 << REGION_BITS) + HALF_REGION;

/// The driver keeps the first KiB of a block's shared memory for itself.
pub const DYNAMIC_SHARED_START: u32 = 1024;
/// Where a shared address holds its block's rank in the cluster.
pub const RANK_SHIFT: u32 = 24;

/// The address of the first byte of global buffer number `buffer`.
pub fn global_base(buffer: usize) -> u64 {
    ((FIRST_BUFFER_REGION + buffer as u64) << REGION_BITS) + HALF_REGION
}

/// What a generic address points into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    Unmapped,
    Shared(u32),
    Local(u32),
    Parameters { offset: i64 },
    Global { buffer: usize, offset: i64 },
}

impl Region {
    #[inline]
    pub fn of(space: Space, address: u64) -> Region {
        let within = address & ((1 << REGION_BITS) - 1);
        let offset = within as i64 - HALF_REGION as i64;
        match (space, address >> REGION_BITS) {
            (Space::Shared, _) => Region::Shared(address as u32),
            (Space::Local, _) => Region::Local(address as u32),
            (_, 0) => Region::Unmapped,
            (_, 1) => u32::try_from(within).map_or(Region::Unmapped, Region::Shared),
            (_, 2) => u32::try_from(within).map_or(Region::Unmapped, Region::Local),
            (_, 3) => Region::Parameters { offset },
            (_, region) => {
                Region::Global { buffer: (region - FIRST_BUFFER_REGION) as usize, offset }
            }
        }
    }
}
