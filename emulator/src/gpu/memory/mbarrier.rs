//! An mbarrier's eight bytes are opaque, so its state is kept beside shared memory, by address.

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::Program;

use crate::gpu::machine::SharedPointer;

#[derive(Clone, Copy, Debug)]
pub struct State {
    pub expected_arrivals: u32,
    pub pending_arrivals: u32,
    /// Negative while bytes have landed that nobody has announced yet.
    pub pending_bytes: i64,
    /// How many phases have completed.
    pub phase: u64,
    /// A phase that no wait sees complete yet, since an asynchronous operation of its lands late.
    pub late_phase: Option<u64>,
    pub is_v1: bool,
}

impl State {
    /// Whether the latest phase with this parity has completed. The one before the first has.
    pub fn has_passed(&self, parity: bool) -> bool {
        (self.phase % 2 == 1) != parity
    }

    /// Whether that phase has completed, but is not to be seen yet.
    pub fn is_late(&self, parity: bool) -> bool {
        self.has_passed(parity) && self.late_phase.is_some_and(|late| late + 1 == self.phase)
    }
}

#[derive(Default)]
pub struct Mbarriers {
    /// By block and address.
    states: FxHashMap<(usize, u32), State>,
    version: u64,
    /// Whether the asynchronous operations that are issued now land late.
    pub lands_late: bool,
    has_late_phases: bool,
}

impl Mbarriers {
    /// Counts changes.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn has_late_phases(&self) -> bool {
        self.has_late_phases
    }

    /// All at once, so that operations which complete in order are seen to.
    pub fn land_late_phases(&mut self) {
        if std::mem::take(&mut self.has_late_phases) {
            self.version += 1;
            self.states.values_mut().for_each(|state| state.late_phase = None);
        }
    }

    pub fn state(&self, at: SharedPointer) -> Option<State> {
        self.states.get(&(at.block, at.offset)).copied()
    }

    /// In the order of their addresses.
    pub fn of_block(&self, block: usize) -> Vec<(SharedPointer, State)> {
        let own = self.states.iter().filter(|(place, _)| place.0 == block);
        let mut own: Vec<_> = own
            .map(|(&(_, offset), &state)| (SharedPointer { block, offset, origin: None }, state))
            .collect();
        own.sort_by_key(|entry| entry.0.offset);
        own
    }

    pub fn set(&mut self, at: SharedPointer, state: Option<State>) {
        self.version += 1;
        self.has_late_phases |= state.is_some_and(|state| state.late_phase.is_some());
        match state {
            Some(state) => self.states.insert((at.block, at.offset), state),
            None => self.states.remove(&(at.block, at.offset)),
        };
    }
}

pub fn describe(program: &Program, at: SharedPointer) -> String {
    match at.origin.map(|id| &program.shared_buffers[id.0 as usize]) {
        Some(buffer) => {
            format!(
                "mbarrier {} of {}",
                at.offset.saturating_sub(buffer.start) / 8,
                crate::finding::quoted(&buffer.name)
            )
        }
        None => format!("the mbarrier at shared address {:#x}", at.offset),
    }
}

/// As the kernel would write it, where that is known.
pub fn name(program: &Program, at: SharedPointer) -> String {
    let around = program.shared_buffers.iter().filter(|buffer| {
        at.offset.wrapping_sub(buffer.start) < buffer.bytes && !buffer.name.contains(' ')
    });
    match around.min_by_key(|buffer| buffer.bytes) {
        Some(buffer) if buffer.bytes == 8 => buffer.name.clone(),
        Some(buffer) => format!("{}[{}]", buffer.name, (at.offset - buffer.start) / 8),
        None => format!("the mbarrier at {:#x}", at.offset),
    }
}
