//! Address operands, and tilesim's map of the generic address space.
//!
//! Every buffer lies in the middle of a region of its own, so that a stray index never lands in
//! another buffer, and addresses are known before the launch. [`AddressMap`] has the exceptions.

use std::ops::Range;

use super::{Reg, Window};

/// An index into [`Program::shared_buffers`](super::Program::shared_buffers).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedId(pub u32);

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
    pub window: Window,
}

impl Address {
    /// One that may point into any memory.
    pub fn new(space: Space, base: Reg, origin: Option<SharedId>) -> Address {
        Address { space, base, origin, window: Window::ANY }
    }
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
/// The part of that in which cooperative groups keep the barriers of their larger tiles.
pub const GROUPS_SCRATCH: Range<u32> = 256..256 + 288;
/// Where a shared address holds its block's rank in the cluster.
pub const RANK_SHIFT: u32 = 24;

/// A local address has the number of its array above these bits, so that it keeps its bounds
/// through loops, calls and memory. Number 0 is all of the thread's local memory.
const LOCAL_ARRAY_SHIFT: u32 = 22;
/// The last numbers are for what a thread allocates as it runs, and are given out in turn.
const FIRST_STACK_NUMBER: usize = 768;
/// The offset from which those allocations grow downwards.
pub const STACK_END: u32 = 1 << 20;

/// The address of byte `offset` of a thread's local memory, as a part of one of
/// [`Program::local_arrays`](super::Program::local_arrays). `None` if there are too many.
pub fn local_address(array: usize, offset: u32) -> Option<u32> {
    (array + 1 < FIRST_STACK_NUMBER).then(|| ((array as u32 + 1) << LOCAL_ARRAY_SHIFT) + offset)
}

/// The same for a thread's allocation with this serial number.
pub fn stack_address(serial: u8, offset: u32) -> u32 {
    ((FIRST_STACK_NUMBER as u32 + u32::from(serial)) << LOCAL_ARRAY_SHIFT) + offset
}

/// The inverse of [`stack_address`], if it is such an address.
#[inline]
pub fn split_stack(address: u32) -> Option<(u8, i64)> {
    let (array, offset) = split_local(address);
    Some(((array? + 1).checked_sub(FIRST_STACK_NUMBER)? as u8, offset))
}

/// The inverse of [`local_address`]. A negative index makes the offset negative.
#[inline]
pub fn split_local(address: u32) -> (Option<usize>, i64) {
    let number = address.wrapping_add(1 << (LOCAL_ARRAY_SHIFT - 1)) >> LOCAL_ARRAY_SHIFT;
    let offset = address.wrapping_sub(number << LOCAL_ARRAY_SHIFT) as i32;
    ((number as usize).checked_sub(1), offset.into())
}

/// The address of the first byte of global buffer number `buffer`.
pub const fn global_base(buffer: usize) -> u64 {
    ((FIRST_BUFFER_REGION + buffer as u64) << REGION_BITS) + HALF_REGION
}

/// The address of a module's variable number `number`. Scratch memory comes after the variables.
pub const fn static_base(number: usize) -> u64 {
    global_base((1 << 16) + number)
}

/// What the driver gives a cooperative launch for `grid.sync()`. It comes after all scratch memory.
pub const GRID_WORKSPACE: u64 = static_base(1 << 16);

/// Finds the buffer that a global address belongs to, though it may be out of its bounds.
#[derive(Clone, Debug)]
pub struct AddressMap {
    /// So many buffers are at their [`global_base`].
    numbered: usize,
    /// In order, and apart. Each has its addresses, and its buffer's number and first byte.
    windows: Vec<(Range<u64>, usize, u64)>,
    /// The buffer that holds the [heap](super::heap), whose allocations have addresses of their own.
    pub heap: Option<usize>,
    /// Whether the launch was given all the memory that its device has.
    pub is_complete: bool,
}

impl Default for AddressMap {
    fn default() -> Self {
        AddressMap::numbering(usize::MAX)
    }
}

impl AddressMap {
    /// So many buffers can have regions before those at which a host keeps its heap.
    pub const REGIONS_BELOW_HOST: usize = 64;

    pub fn numbering(numbered: usize) -> AddressMap {
        AddressMap { numbered, windows: Vec::new(), heap: None, is_complete: false }
    }

    /// Takes the address and the size of each buffer. An address between them may be that of an
    /// array which the launch was not given, unless it is sure to be `stray` from one that it was.
    pub fn add_host_arrays(&mut self, arrays: impl Iterator<Item = (u64, u64)>, stray: bool) {
        let arrays = arrays.enumerate().map(|(at, (base, bytes))| (base, bytes.min(1 << 55), at));
        let mut arrays: Vec<_> = arrays.filter(|array| array.0 != 0).collect();
        arrays.sort_unstable();
        // An allocator keeps at least its own 16 bytes between two arrays.
        let reach = if stray { HALF_REGION } else { 16 };
        let mut start = 0;
        for (place, &(base, bytes, buffer)) in arrays.iter().enumerate() {
            let (end, next) = (base + bytes, arrays.get(place + 1).map_or(u64::MAX, |it| it.0));
            // Indices are too large more often than they are negative.
            let stop = (end + reach).min(next - next.saturating_sub(end) / 4).max(end);
            self.windows.push((start.max(base.saturating_sub(reach))..stop, buffer, base));
            start = stop;
        }
    }

    /// For a [`static_base`] above all addresses so far.
    pub fn add_region(&mut self, base: u64, buffer: usize) {
        self.windows.push((base - HALF_REGION..base + HALF_REGION, buffer, base));
    }

    /// The buffer, and the offset from its first byte.
    #[inline]
    pub fn find(&self, address: u64) -> Option<(usize, i64)> {
        match Region::of(Space::Generic, address) {
            Region::Global { buffer, offset } if buffer < self.numbered => Some((buffer, offset)),
            _ => {
                let place = self.windows.partition_point(|window| window.0.end <= address);
                let (_, buffer, base) =
                    self.windows.get(place).filter(|it| it.0.start <= address)?;
                Some((*buffer, address.wrapping_sub(*base) as i64))
            }
        }
    }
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
