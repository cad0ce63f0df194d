//! Barriers in shared memory (9.7.13.15).

use super::register::Visitor;
use super::{Address, Reg};

/// The largest count of arrivals, and the largest magnitude of pending bytes.
pub const MAX_COUNT: u32 = (1 << 20) - 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Mbarrier {
    pub address: Address,
    pub op: MbarrierOp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MbarrierOp {
    Init {
        count: Reg,
    },
    Invalidate,
    /// `arrive`, after an `expect_tx` if there are bytes. `state` receives the phase arrived on.
    Arrive {
        state: Reg,
        count: Reg,
        expect_bytes: Option<Reg>,
        may_complete: bool,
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
    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        v.reads([&mut self.address.base]);
        match &mut self.op {
            MbarrierOp::Invalidate => v,
            MbarrierOp::Init { count: reg }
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
