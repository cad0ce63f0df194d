//! `mbarrier`: arrivals, pending bytes and phases (PTX 9.7.13.15).
//!
//! An mbarrier's eight bytes are opaque, so its state is kept beside shared memory, by address.

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::mbarrier::{MAX_COUNT, Mbarrier, MbarrierOp};
use tilesim_isa::gpu::{Address, Program};

use super::illegal;
use super::memory::SharedPointer;
use super::order::Order;
use super::step::{Context, Flow, Step, Wait};
use crate::gpu::access::{Access, Route};
use crate::{Fault, Kind};

#[derive(Clone, Copy, Debug)]
pub(super) struct State {
    pub expected_arrivals: u32,
    pub pending_arrivals: u32,
    /// Negative while bytes have landed that nobody has announced yet.
    pub pending_bytes: i64,
    /// How many phases have completed.
    pub phase: u64,
}

impl State {
    /// Whether the latest phase with this parity has completed. The one before the first has.
    pub fn has_passed(&self, parity: bool) -> bool {
        (self.phase % 2 == 1) != parity
    }
}

#[derive(Default)]
pub(super) struct Mbarriers {
    /// By block and address.
    states: FxHashMap<(usize, u32), State>,
    version: u64,
}

impl Mbarriers {
    /// Counts changes.
    pub fn version(&self) -> u64 {
        self.version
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

    fn set(&mut self, at: SharedPointer, state: Option<State>) {
        self.version += 1;
        match state {
            Some(state) => self.states.insert((at.block, at.offset), state),
            None => self.states.remove(&(at.block, at.offset)),
        };
    }
}

impl Step<'_, '_> {
    pub(super) fn mbarrier(&mut self, Mbarrier { address, op }: &Mbarrier) -> Result<Flow, Fault> {
        let (mut flow, access) = (Flow::Next, self.access(Route::Generic));
        if self.arrive_together(access, address, op)? {
            self.tell(Order::tick);
            return Ok(flow);
        }
        for lane in self.lanes() {
            let at = self.shared_pointer(address, lane)?;
            match *op {
                MbarrierOp::Init { count } => self.initialize(at, self.word(count, lane))?,
                MbarrierOp::Invalidate => {
                    self.state(at)?;
                    self.units.mbarriers.set(at, None);
                }
                MbarrierOp::Arrive { state, count, expect_bytes, may_complete } => {
                    let bytes = expect_bytes.map_or(0, |bytes| self.word(bytes, lane));
                    let count = self.word(count, lane);
                    let phase = self.update(access, at, count, bytes.into())?;
                    if !may_complete && self.state(at)?.phase != phase {
                        return Err(self
                            .misuse(at, "an arrival marked `noComplete` completes the phase of"));
                    }
                    self.registers.set(state, lane, phase % 2);
                }
                MbarrierOp::ExpectBytes { bytes } => {
                    let bytes = self.word(bytes, lane);
                    self.update(access, at, 0, bytes.into())?;
                }
                MbarrierOp::CompleteBytes { bytes } => {
                    let bytes = self.word(bytes, lane);
                    self.complete_bytes(access, at, bytes)?;
                }
                MbarrierOp::Wait { phase } => {
                    let unmet = self.unmet(at, self.word(phase, lane))?;
                    self.tell(|order, _| order.await_mbarrier(access, at, unmet.is_none()));
                    if let Some(wait) = unmet {
                        return Ok(Flow::Blocked(wait));
                    }
                    if self.registers.is_uniform(address.base) && self.registers.is_uniform(phase) {
                        break;
                    }
                }
                MbarrierOp::Test { done, phase } => {
                    let unmet = self.unmet(at, self.word(phase, lane))?;
                    if unmet.is_none() {
                        self.tell(|order, _| order.await_mbarrier(access, at, true));
                    }
                    self.registers.set(done, lane, unmet.is_none().into());
                    flow = unmet.map_or(flow, Flow::Polled);
                }
            }
        }
        if !matches!(op, MbarrierOp::Wait { .. } | MbarrierOp::Test { .. }) {
            self.tell(Order::tick);
        }
        Ok(flow)
    }

    /// Makes the lanes' arrivals at once, if they fall in one phase of one mbarrier. Returns whether it did.
    fn arrive_together(
        &mut self,
        by: Access,
        address: &Address,
        op: &MbarrierOp,
    ) -> Result<bool, Fault> {
        let MbarrierOp::Arrive { state, count, expect_bytes, may_complete: true } = *op else {
            return Ok(false);
        };
        let lane = self.first_lane();
        let base = self.registers.get(address.base, lane);
        let is_alike =
            |other| self.registers.get(address.base, other) == base && self.word(count, other) != 0;
        if !self.lanes().all(is_alike) {
            return Ok(false);
        }
        let at = self.shared_pointer(address, lane)?;
        let sum = |reg| self.lanes().map(|lane| i64::from(self.word(reg, lane))).sum::<i64>();
        let (arrivals, bytes) = (sum(count), expect_bytes.map_or(0, sum));
        if arrivals > self.state(at)?.pending_arrivals.into() {
            return Ok(false);
        }
        let phase = self.update(by, at, arrivals as u32, bytes)?;
        self.registers.fill(state, self.mask, phase % 2);
        Ok(true)
    }

    fn initialize(&mut self, at: SharedPointer, count: u32) -> Result<(), Fault> {
        if !(1..=MAX_COUNT).contains(&count) {
            return Err(illegal(format!(
                "an mbarrier expects 1 to {MAX_COUNT} arrivals, not {count}"
            )));
        }
        let access = self.access(Route::Generic);
        self.memory.write(access, at.aligned(8, "an mbarrier")?.into(), &[0; 8])?;
        self.tell(|order, _| order.initialize_mbarrier(access, at));
        self.units.mbarriers.set(
            at,
            Some(State {
                expected_arrivals: count,
                pending_arrivals: count,
                pending_bytes: 0,
                phase: 0,
            }),
        );
        Ok(())
    }

    fn unmet(&self, at: SharedPointer, phase: u32) -> Result<Option<Wait>, Fault> {
        if at.block != self.block {
            return Err(illegal("a thread can wait only on an mbarrier of its own block"));
        }
        let parity = phase % 2 == 1;
        Ok((!self.state(at)?.has_passed(parity)).then_some(Wait::Mbarrier { mbarrier: at, parity }))
    }
}

impl Context<'_> {
    pub(super) fn arrive_once(&mut self, by: Access, at: SharedPointer) -> Result<(), Fault> {
        self.update(by, at, 1, 0).map(|_| ())
    }

    pub(super) fn complete_bytes(
        &mut self,
        by: Access,
        at: SharedPointer,
        bytes: u32,
    ) -> Result<(), Fault> {
        self.update(by, at, 0, -i64::from(bytes)).map(|_| ())
    }

    /// Adds pending bytes, then arrives. Returns the phase that this happened in.
    fn update(
        &mut self,
        by: Access,
        at: SharedPointer,
        arrivals: u32,
        bytes: i64,
    ) -> Result<u64, Fault> {
        let old = self.state(at)?;
        let Some(pending_arrivals) = old.pending_arrivals.checked_sub(arrivals) else {
            let needed = old.pending_arrivals;
            return Err(self.misuse(
                at,
                &format!("{arrivals} arrivals come, but only {needed} are pending, on"),
            ));
        };
        let pending_bytes = old.pending_bytes + bytes;
        if pending_bytes.unsigned_abs() > MAX_COUNT.into() {
            return Err(self.misuse(at, &format!("{pending_bytes} pending bytes overflow")));
        }
        let new = match (pending_arrivals, pending_bytes) {
            (0, 0) => State {
                pending_arrivals: old.expected_arrivals,
                pending_bytes,
                phase: old.phase + 1,
                ..old
            },
            _ => State { pending_arrivals, pending_bytes, ..old },
        };
        self.units.mbarriers.set(at, Some(new));
        if let Some(order) = self.memory.order() {
            order.signal_mbarrier(by, at, new.phase != old.phase);
        }
        if let Some(probed) = self.memory.probed() {
            probed.note_signal(at, new.phase != old.phase);
        }
        Ok(old.phase)
    }

    #[cold]
    fn misuse(&self, at: SharedPointer, what_happens_to: &str) -> Fault {
        Fault::new(Kind::BarrierMisuse, format!("{what_happens_to} {}", describe(self.program, at)))
    }

    fn state(&self, at: SharedPointer) -> Result<State, Fault> {
        self.memory.check_mbarrier(at)?;
        self.units.mbarriers.state(at).ok_or_else(|| self.misuse(at, "nothing has initialised"))
    }
}

pub(super) fn describe(program: &Program, at: SharedPointer) -> String {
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
pub(super) fn name(program: &Program, at: SharedPointer) -> String {
    let around = program.shared_buffers.iter().filter(|buffer| {
        at.offset.wrapping_sub(buffer.start) < buffer.bytes && !buffer.name.contains(' ')
    });
    match around.min_by_key(|buffer| buffer.bytes) {
        Some(buffer) if buffer.bytes == 8 => buffer.name.clone(),
        Some(buffer) => format!("{}[{}]", buffer.name, (at.offset - buffer.start) / 8),
        None => format!("the mbarrier at {:#x}", at.offset),
    }
}
