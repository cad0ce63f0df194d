//! Transfers that a thread starts and does not wait for, but that stay in the generic proxy.

use super::alu::AluOp;
use super::register::Visitor;
use super::{Address, Reg};

#[derive(Clone, Debug, PartialEq)]
pub enum ThreadAsyncOp {
    /// `cp.async` (9.7.9.25.3), from global to shared memory. Zeros follow the `read_bytes`.
    Copy {
        dst: Address,
        src: Address,
        bytes: u8,
        read_bytes: Reg,
    },
    CommitGroup,
    WaitGroup {
        newest_pending: u32,
    },
    /// `cp.async.mbarrier.arrive`: the open phase also waits for the thread's earlier copies.
    /// With `.noinc`, their end `counts` as one of the expected arrivals.
    Arrive {
        mbarrier: Address,
        counts: bool,
    },
    /// `st.async` (9.7.9.12), or `red.async` (9.7.13.7) if there is an `update`.
    Store {
        src: Box<[Reg]>,
        dst: Address,
        mbarrier: Address,
        update: Option<AluOp>,
    },
}

impl ThreadAsyncOp {
    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        match self {
            ThreadAsyncOp::Copy { dst, src, read_bytes, .. } => {
                v.reads([&mut dst.base, &mut src.base, read_bytes])
            }
            ThreadAsyncOp::CommitGroup | ThreadAsyncOp::WaitGroup { .. } => v,
            ThreadAsyncOp::Arrive { mbarrier, .. } => v.reads([&mut mbarrier.base]),
            ThreadAsyncOp::Store { src, dst, mbarrier, .. } => {
                v.reads([&mut dst.base, &mut mbarrier.base]).reads(src)
            }
        }
    }
}
