//! Memory that a device can reach: the host's own, or a module's.

use std::ops::Range;
use std::{ptr, slice};

use tilesim_emulator::gpu::Lent;

/// What compilers and TMA care about. A launch's buffer starts at a multiple of this.
const ALIGNMENT: usize = 16;

/// Bytes at their host address. Nothing is copied to make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    address: usize,
    /// By which kernels know it. It is the host's, unless the host is not to reach it.
    device_address: u64,
    bytes: usize,
    is_writable: bool,
}

impl Allocation {
    /// # Safety
    /// The bytes must stay readable, and writable if that is claimed, until the last call that is
    /// given the allocation has returned. Meanwhile no one else may use the bytes that a kernel
    /// writes, or write those that it reads, as on a GPU.
    #[expect(unsafe_code, reason = "a program lends its memory by address")]
    pub unsafe fn borrow(address: usize, bytes: usize, is_writable: bool) -> Allocation {
        let address = if bytes == 0 { 0 } else { address };
        Allocation { address, device_address: address as u64, bytes, is_writable }
    }

    pub(crate) fn at_device_address(self, device_address: u64) -> Allocation {
        Allocation { device_address, ..self }
    }

    pub(crate) fn device_range(&self) -> Range<u64> {
        self.device_address..self.device_address + self.bytes as u64
    }

    pub(crate) fn part(&self, offsets: Range<usize>) -> Allocation {
        assert!(offsets.start <= offsets.end && offsets.end <= self.bytes);
        let (address, bytes) = (self.address + offsets.start, offsets.len());
        let device_address = self.device_address + offsets.start as u64;
        Allocation { address, device_address, bytes, ..*self }
    }

    pub fn range(&self) -> Range<usize> {
        self.address..self.address + self.bytes
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// How many bytes its buffer has before it, to keep its alignment.
    pub(crate) fn lead(&self) -> usize {
        self.address % ALIGNMENT
    }
}

#[expect(unsafe_code, reason = "a program lends its memory by address")]
impl Allocation {
    pub(crate) fn read<T>(&self, reader: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: `borrow` was promised that the bytes can be read.
        reader(unsafe { slice::from_raw_parts(start(self), self.bytes) })
    }

    fn write(&self, writer: impl FnOnce(&mut [u8])) {
        assert!(self.is_writable);
        // SAFETY: `borrow` was promised that the bytes can be written, and that no one else uses them.
        writer(unsafe { slice::from_raw_parts_mut(start(self), self.bytes) })
    }

    pub(crate) fn put(&self, bytes: &[u8]) {
        self.write(|own| own.copy_from_slice(bytes));
    }

    /// The two may overlap.
    pub(crate) fn copy_from(&self, source: &Allocation) {
        assert!(self.is_writable && self.bytes == source.bytes);
        // SAFETY: as `borrow` was promised of each.
        unsafe { start(self).copy_from(start(source), self.bytes) }
    }

    /// The last repeat may be cut short.
    pub(crate) fn repeat(&self, pattern: &[u8]) {
        let page = pattern.repeat(self.bytes.clamp(1, 4096).div_ceil(pattern.len()));
        self.write(|own| {
            own.chunks_mut(page.len()).for_each(|it| it.copy_from_slice(&page[..it.len()]))
        });
    }

    /// Repeats `pattern` over a part of it, in step with the addresses.
    pub(crate) fn fill(&self, part: Range<usize>, mut pattern: [u8; 2]) {
        pattern.rotate_left((self.address + part.start) % 2);
        self.part(part).repeat(&pattern);
    }
}

/// The allocations of one launch, which do not overlap.
pub(crate) struct Loan {
    allocations: Vec<Allocation>,
    /// For those that have a lead, which is not ours to borrow.
    copies: Vec<Option<Vec<u8>>>,
}

#[expect(unsafe_code, reason = "a program lends its memory by address")]
impl Loan {
    /// Fails with the places of two that overlap.
    pub fn new(allocations: Vec<Allocation>) -> Result<Loan, [usize; 2]> {
        let mut order: Vec<usize> = (0..allocations.len()).collect();
        order.sort_by_key(|&at| allocations[at].address);
        let overlap = |it: &&[usize]| allocations[it[0]].range().end > allocations[it[1]].address;
        if let Some(pair) = order.windows(2).find(overlap) {
            return Err([pair[0].max(pair[1]), pair[0].min(pair[1])]);
        }
        let copy = |it: &Allocation| {
            // SAFETY: `borrow` was promised that the bytes can be read.
            let bytes = unsafe { slice::from_raw_parts(start(it), it.bytes) };
            (it.lead() != 0).then(|| [&[0; ALIGNMENT][..it.lead()], bytes].concat())
        };
        Ok(Loan { copies: allocations.iter().map(copy).collect(), allocations })
    }

    pub fn buffers(&mut self) -> Vec<Lent<'_>> {
        let pairs = self.allocations.iter().zip(&mut self.copies);
        let lent = pairs.map(|(it, copy)| match (copy, it.is_writable) {
            (Some(copy), _) => Lent::Writable(copy),
            (None, true) => {
                // SAFETY: as `borrow` was promised. No two overlap, and `self` is borrowed mutably, so
                // this is our only slice of them. The emulator stores only the bytes that a kernel
                // writes, so another thread may go on using the rest.
                Lent::Writable(unsafe { slice::from_raw_parts_mut(start(it), it.bytes) })
            }
            // SAFETY: likewise.
            (None, false) => Lent::ReadOnly(unsafe { slice::from_raw_parts(start(it), it.bytes) }),
        });
        lent.collect()
    }

    pub fn has_copies(&self) -> bool {
        self.copies.iter().any(Option::is_some)
    }

    /// If a buffer is a copy, passes these bytes of it on to its allocation.
    pub fn write_back(&mut self, buffer: usize, bytes: Range<usize>) {
        let (it, lead) = (&self.allocations[buffer], self.allocations[buffer].lead());
        if let Some(copy) = self.copies[buffer].as_ref().filter(|_| it.is_writable) {
            let first = bytes.start.max(lead);
            let new = &copy[first..bytes.end.max(first)];
            // SAFETY: the allocation is writable, and is the copy's bytes after the lead.
            unsafe { start(it).add(first - lead).copy_from(new.as_ptr(), new.len()) }
        }
    }
}

fn start(allocation: &Allocation) -> *mut u8 {
    match allocation.address {
        0 => ptr::dangling_mut(),
        address => ptr::with_exposed_provenance_mut(address),
    }
}
