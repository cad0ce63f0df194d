//! `mbarrier`: arrivals, pending bytes and phases (PTX 9.7.13.15).

use tilesim_isa::gpu::Address;
use tilesim_isa::gpu::mbarrier::{MAX_COUNT, MAX_V1_COUNT, Mbarrier, MbarrierOp};

use super::Port;
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{
    Access, Flow, Issue, Route, SharedPointer, Wait, WriteMask, illegal, members,
};
use crate::gpu::memory::Memory;
use crate::gpu::memory::mbarrier::{State, describe};
use crate::{Fault, Kind};

pub fn execute(
    Mbarrier { address, op, .. }: &Mbarrier,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    let (mut flow, by) = (Flow::Next, warp.access(Route::Generic));
    if arrive_together(address, op, warp, port)? {
        return Ok(flow);
    }
    let mut left = warp.mask.lanes;
    while let Some(lane) = members(left).next() {
        let at = port.shared_pointer(warp, address, lane)?;
        // Lanes that wait for one phase do so as one. All others take turns.
        let alike = warp.alike(address.base, lane);
        let lanes = match *op {
            MbarrierOp::Wait { phase } | MbarrierOp::Test { phase, .. } => {
                alike & warp.alike(phase, lane)
            }
            _ => 1 << lane,
        };
        let by = by.by_lanes(if let MbarrierOp::Arrive { .. } = op { alike } else { lanes });
        left &= !lanes;
        match *op {
            MbarrierOp::Init { count, is_v1 } => {
                initialize(port, by, at, warp.word(count, lane), is_v1)?
            }
            MbarrierOp::Layout { is_v1 } => {
                warp.registers.set(is_v1, lane, state_of(port, at)?.is_v1.into());
                port.emit(Event::MbarrierExamined { by, at });
            }
            MbarrierOp::Invalidate => {
                state_of(port, at)?;
                port.set_mbarrier(at, None);
                port.emit(Event::MbarrierInvalidated { by, at });
            }
            MbarrierOp::Arrive { state, count, expect_bytes, may_complete, drops } => {
                let bytes = expect_bytes.map_or(0, |bytes| warp.word(bytes, lane));
                let count = warp.word(count, lane);
                let old = state_of(port, at)?;
                if drops {
                    let expected_arrivals = old.expected_arrivals.saturating_sub(count);
                    port.set_mbarrier(at, Some(State { expected_arrivals, ..old }));
                }
                let phase = update(port, by, at, count, bytes.into())?;
                if !may_complete && state_of(port, at)?.phase != phase {
                    return Err(misuse(
                        port,
                        at,
                        "an arrival marked `noComplete` completes the phase of",
                    ));
                }
                let pending = if may_complete { 0 } else { u64::from(old.pending_arrivals) };
                warp.registers.set(state, lane, 2 * pending + phase % 2);
            }
            MbarrierOp::ExpectBytes { bytes } => {
                let bytes = warp.word(bytes, lane);
                update(port, by, at, 0, bytes.into())?;
            }
            MbarrierOp::CompleteBytes { bytes } => {
                let bytes = warp.word(bytes, lane);
                complete_bytes(port, by, at, bytes)?;
            }
            MbarrierOp::Wait { phase } => {
                let (unmet, is_late) = unmet(port, warp, at, warp.word(phase, lane))?;
                if !is_late {
                    port.emit(Event::MbarrierAwaited { by, at, passes: unmet.is_none() });
                }
                if let Some(wait) = unmet {
                    return Ok(Flow::Blocked(wait));
                }
            }
            MbarrierOp::Test { done, phase } => {
                let (unmet, _) = unmet(port, warp, at, warp.word(phase, lane))?;
                if unmet.is_none() {
                    port.emit(Event::MbarrierAwaited { by, at, passes: true });
                }
                let mask = WriteMask { lanes, is_whole: lanes == warp.live };
                warp.registers.fill(done, mask, unmet.is_none().into());
                flow = unmet.map_or(flow, Flow::Polled);
            }
        }
    }
    Ok(flow)
}

/// Makes the lanes' arrivals at once, if they fall in one phase of one mbarrier. Returns whether it did.
fn arrive_together(
    address: &Address,
    op: &MbarrierOp,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<bool, Fault> {
    let MbarrierOp::Arrive { state, count, expect_bytes, may_complete: true, drops: false } = *op
    else {
        return Ok(false);
    };
    let lane = warp.first_lane();
    let is_shared = |reg| warp.alike(reg, lane) == warp.mask.lanes;
    let none_is_zero = if is_shared(count) {
        warp.word(count, lane) != 0
    } else {
        warp.lanes().all(|other| warp.word(count, other) != 0)
    };
    if !is_shared(address.base) || !none_is_zero {
        return Ok(false);
    }
    let at = port.shared_pointer(warp, address, lane)?;
    let sum = |reg| match is_shared(reg) {
        true => i64::from(warp.word(reg, lane)) * i64::from(warp.mask.lanes.count_ones()),
        false => warp.lanes().map(|lane| i64::from(warp.word(reg, lane))).sum(),
    };
    let (arrivals, bytes) = (sum(count), expect_bytes.map_or(0, sum));
    if arrivals > state_of(port, at)?.pending_arrivals.into() {
        return Ok(false);
    }
    let phase = update(port, warp.access(Route::Generic), at, arrivals as u32, bytes)?;
    warp.registers.fill(state, warp.mask, phase % 2);
    Ok(true)
}

fn initialize(
    port: &mut Port<impl Observer>,
    by: Access,
    at: SharedPointer,
    count: u32,
    is_v1: bool,
) -> Result<(), Fault> {
    let most = if is_v1 { MAX_V1_COUNT } else { MAX_COUNT };
    if !(1..=most).contains(&count) {
        return Err(illegal(format!("an mbarrier expects 1 to {most} arrivals, not {count}")));
    }
    port.write(by, at.aligned(8, "an mbarrier")?.into(), &[0; 8])?;
    port.emit(Event::MbarrierInitialized { by, at });
    port.set_mbarrier(
        at,
        Some(State {
            expected_arrivals: count,
            pending_arrivals: count,
            pending_bytes: 0,
            phase: 0,
            late_phase: None,
            is_v1,
        }),
    );
    Ok(())
}

/// What a thread must still wait for, and whether only because the phase lands late.
fn unmet(
    memory: &Memory,
    warp: &Issue,
    at: SharedPointer,
    phase: u32,
) -> Result<(Option<Wait>, bool), Fault> {
    if at.block != warp.block {
        return Err(illegal("a thread can wait only on an mbarrier of its own block"));
    }
    let (parity, state) = (phase % 2 == 1, state_of(memory, at)?);
    let is_late = state.is_late(parity);
    let wait = Wait::Mbarrier { mbarrier: at, parity };
    Ok(((!state.has_passed(parity) || is_late).then_some(wait), is_late))
}

pub fn arrive_once(
    port: &mut Port<impl Observer>,
    by: Access,
    at: SharedPointer,
) -> Result<(), Fault> {
    update(port, by, at, 1, 0).map(|_| ())
}

pub fn complete_bytes(
    port: &mut Port<impl Observer>,
    by: Access,
    at: SharedPointer,
    bytes: u32,
) -> Result<(), Fault> {
    update(port, by, at, 0, -i64::from(bytes)).map(|_| ())
}

/// Adds pending bytes, then arrives. Returns the phase that this happened in.
fn update(
    port: &mut Port<impl Observer>,
    by: Access,
    at: SharedPointer,
    arrivals: u32,
    bytes: i64,
) -> Result<u64, Fault> {
    let mut old = state_of(port, at)?;
    if by.route != Route::Generic && port.cluster().mbarriers.lands_late {
        old.late_phase = Some(old.phase);
    }
    let Some(pending_arrivals) = old.pending_arrivals.checked_sub(arrivals) else {
        let needed = old.pending_arrivals;
        return Err(misuse(
            port,
            at,
            &format!("{arrivals} arrivals come, but only {needed} are pending, on"),
        ));
    };
    let pending_bytes = old.pending_bytes + bytes;
    if pending_bytes.unsigned_abs() > MAX_COUNT.into() {
        return Err(misuse(port, at, &format!("{pending_bytes} pending bytes overflow")));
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
    port.set_mbarrier(at, Some(new));
    let (arrives, completes) = (arrivals > 0, new.phase != old.phase);
    port.emit(Event::MbarrierSignalled { by, at, arrives, bytes, completes });
    Ok(old.phase)
}

#[cold]
fn misuse(memory: &Memory, at: SharedPointer, what_happens_to: &str) -> Fault {
    Fault::new(Kind::BarrierMisuse, format!("{what_happens_to} {}", describe(memory.program, at)))
}

#[inline]
fn state_of(memory: &Memory, at: SharedPointer) -> Result<State, Fault> {
    memory.check_mbarrier(at)?;
    memory
        .cluster()
        .mbarriers
        .state(at)
        .ok_or_else(|| misuse(memory, at, "nothing has initialised"))
}
