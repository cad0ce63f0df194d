//! Barriers in shared memory (9.7.13.15).

use super::register::Visitor;
use super::semantics::{Ordering, Scope, Semantics};
use super::{Address, Reg};

/// The largest count of arrivals, and the largest magnitude of pending bytes.
pub const MAX_COUNT: u32 = (1 << 20) - 1;
/// The largest count of arrivals in `.layout::v1`.
pub const MAX_V1_COUNT: u32 = (1 << 9) - 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Mbarrier {
    pub address: Address,
    pub op: MbarrierOp,
    pub semantics: Semantics,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MbarrierOp {
    Init {
        count: Reg,
        is_v1: bool,
    },
    /// `check_layout`
    Layout {
        is_v1: Reg,
    },
    Invalidate,
    /// `arrive`, after an `expect_tx` if there are bytes. `state` receives the parity of the phase
    /// arrived on, and above that, unless it `may_complete`, the arrivals that were pending.
    Arrive {
        state: Reg,
        count: Reg,
        expect_bytes: Option<Reg>,
        may_complete: bool,
        /// `arrive_drop`: later phases expect so many fewer.
        drops: bool,
    },
    ExpectBytes {
        bytes: Reg,
    },
    CompleteBytes {
        bytes: Reg,
    },
    /// Blocks until the phase whose parity is the low bit of `phase` has completed.
    Wait {
        phase: Reg,
    },
    /// `test_wait` and `try_wait`, which never blocks here.
    Test {
        done: Reg,
        phase: Reg,
    },
}

impl Mbarrier {
    /// With the semantics that the instruction has unless it names others.
    pub fn new(address: Address, op: MbarrierOp) -> Mbarrier {
        let ordering = match op {
            MbarrierOp::Arrive { .. } => Ordering::Release,
            MbarrierOp::Wait { .. } | MbarrierOp::Test { .. } => Ordering::Acquire,
            _ => Ordering::Relaxed,
        };
        Mbarrier { address, op, semantics: Semantics::new(ordering, Scope::Block) }
    }

    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        v.reads([&mut self.address.base]);
        match &mut self.op {
            MbarrierOp::Invalidate => v,
            MbarrierOp::Layout { is_v1 } => v.writes([is_v1]),
            MbarrierOp::Init { count: reg, .. }
            | MbarrierOp::ExpectBytes { bytes: reg }
            | MbarrierOp::CompleteBytes { bytes: reg }
            | MbarrierOp::Wait { phase: reg } => v.reads([reg]),
            MbarrierOp::Arrive { state, count, expect_bytes, .. } => {
                v.reads([count]).reads(expect_bytes).writes([state])
            }
            MbarrierOp::Test { done, phase } => v.reads([phase]).writes([done]),
        }
    }
}
