//! Where the buffers of several GPUs lie in the one address space that they share.

use super::address::{Region, Space, global_base};

/// Buffer number `FIRST_MULTICAST + i` stands for buffer `i` of every device at once.
const FIRST_MULTICAST: usize = 1 << 15;

/// A GPU's place among those that run a launch together. Buffers are numbered device after device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    pub index: usize,
    pub count: usize,
    /// How many global buffers each device has.
    pub buffers: usize,
}

impl Device {
    /// How many buffers all devices can have together.
    pub const MAX_BUFFERS: usize = FIRST_MULTICAST;

    /// The only one, whatever the number of its buffers.
    pub const ALONE: Device = Device { index: 0, count: 1, buffers: Device::MAX_BUFFERS };

    /// What a reference to the memory of a device outside the mesh points to.
    pub const NOWHERE: u64 = 1 << 39;

    /// The device whose memory holds buffer number `buffer`.
    #[inline]
    pub fn owner(self, buffer: usize) -> usize {
        if self.count == 1 { 0 } else { buffer / self.buffers }
    }

    /// The address of device `device`'s own buffer number `buffer`.
    pub fn base(self, device: usize, buffer: usize) -> u64 {
        global_base(device * self.buffers + buffer)
    }

    /// The multimem address of each device's own buffer number `buffer`.
    pub fn multicast_base(self, buffer: usize) -> u64 {
        global_base(FIRST_MULTICAST + buffer)
    }

    /// For each device, what turns a multimem address into that of its copy by a wrapping addition.
    pub fn replica_offsets(self) -> impl Iterator<Item = u64> {
        (0..self.count).map(move |device| self.base(device, 0).wrapping_sub(self.multicast_base(0)))
    }

    pub fn is_multicast(self, address: u64) -> bool {
        let buffers = FIRST_MULTICAST..FIRST_MULTICAST + self.buffers;
        matches!(Region::of(Space::Generic, address), Region::Global { buffer, .. } if buffers.contains(&buffer))
    }

    /// Where a bulk store to `address` lands: there, or on every device if it is a multimem address.
    pub fn destinations(self, address: u64) -> impl Iterator<Item = u64> {
        let is_multicast = self.is_multicast(address);
        let offsets = self.replica_offsets().filter(move |_| is_multicast);
        offsets.chain((!is_multicast).then_some(0)).map(move |offset| address.wrapping_add(offset))
    }
}
