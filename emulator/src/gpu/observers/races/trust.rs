//! Buffers of global memory whose accesses need no record.
//!
//! Nothing can race in a buffer that a launch only reads, or that it only writes, each byte once. Most
//! are such, so each is trusted to be. A launch that proves otherwise is taken back and starts again
//! with less trust, and so finds what it would have found with none.

use crate::gpu::machine::{Access, Effect};
use crate::gpu::memory::buffer_bit;

/// The buffers whose weak reads and writes go unrecorded, each by its [`buffer_bit`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Trust {
    pub reads: u64,
    pub writes: u64,
}

impl Trust {
    pub fn of(buffers: u64) -> Trust {
        Trust { reads: buffers, writes: buffers }
    }
}

/// The buffers that have been read and written on trust, and those that have records.
#[derive(Clone, Copy, Default)]
pub struct Dealings {
    read: u64,
    pub written: u64,
    recorded: u64,
}

impl Dealings {
    /// Notes an access, and returns whether it needs a record.
    #[inline]
    pub fn note(&mut self, trust: Trust, by: Access, effect: Effect, buffer: usize) -> bool {
        let (bit, recorded) = (buffer_bit(buffer), &mut self.recorded);
        let (trusted, unrecorded) = match effect {
            Effect::Read => (trust.reads, &mut self.read),
            _ => (trust.writes, &mut self.written),
        };
        let needs_record = by.atomic || bit & trusted & !*recorded == 0;
        *(if needs_record { recorded } else { unrecorded }) |= bit;
        needs_record
    }

    pub fn add(&mut self, other: Dealings) {
        self.read |= other.read;
        self.written |= other.written;
        self.recorded |= other.recorded;
    }

    /// The buffers that should not have been trusted. The `rewritten` have had a byte written twice.
    #[inline]
    pub fn breaches(&self, rewritten: u64) -> u64 {
        (self.written & (self.read | self.recorded | rewritten)) | (self.read & self.recorded)
    }
}
