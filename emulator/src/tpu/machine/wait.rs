//! What a core can be blocked on.

use tilesim_isa::SiteId;

use crate::tpu::memory::{Memory, View};

/// A loop reads semaphores this often in vain before its state is compared from read to read.
const READS_BEFORE_WATCHING: u64 = 16;

pub(super) struct Wait {
    pub semaphore: View,
    pub until: Until,
    pub site: SiteId,
}

#[derive(Clone, Copy)]
pub(super) enum Until {
    Bytes(i64),
    Signals(i64),
    /// A loop reads the semaphore, and goes round in circles while memory has this version.
    Change(u64),
}

impl Wait {
    pub fn is_over(&self, memory: &Memory) -> bool {
        match self.until {
            // The wait itself reports a semaphore that is out of bounds.
            Until::Bytes(needed) | Until::Signals(needed) => {
                !memory.count(&self.semaphore).is_ok_and(|count| count < needed)
            }
            Until::Change(version) => memory.version != version,
        }
    }

    /// The wait as a noun phrase, and what its semaphore holds.
    pub fn describe(&self, memory: &Memory) -> (String, i64) {
        let name = format!("`{}{}`", memory.name(&self.semaphore), self.semaphore.region());
        let what = match self.until {
            Until::Bytes(needed) => format!("a wait for {needed} bytes on {name}"),
            Until::Signals(needed) => format!("a wait for {needed} on {name}"),
            Until::Change(_) => format!("a loop that reads {name}"),
        };
        (what, memory.count(&self.semaphore).unwrap_or_default())
    }
}

/// Brent's cycle detection over the reads of semaphores between which no memory changes.
#[derive(Default)]
pub(super) struct Polling {
    version: u64,
    reads: u64,
    /// An instruction, and the registers before it.
    remembered: Option<(usize, Vec<Vec<u32>>)>,
}

impl Polling {
    /// Notes a read, and says whether the core has been in this very state before.
    pub fn repeats(&mut self, version: u64, at: usize, tiles: &[Vec<u32>]) -> bool {
        if version != self.version {
            *self = Polling { version, ..Polling::default() };
        }
        if self.remembered.as_ref().is_some_and(|state| state.0 == at && state.1 == tiles) {
            return true;
        }
        self.reads += 1;
        if self.reads >= READS_BEFORE_WATCHING && self.reads.is_power_of_two() {
            self.remembered = Some((at, tiles.to_vec()));
        }
        false
    }

    /// A grid step never repeats another.
    pub fn forget(&mut self) {
        *self = Polling::default();
    }
}
