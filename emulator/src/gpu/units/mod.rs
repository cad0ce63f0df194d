//! What instructions do. A family has a file or a folder, whose functions take the issuing warp, the
//! [`Port`] to memory and to the observers, and no other state than the family's own.

mod alu;
mod atomic;
mod barrier;
mod coalesced;
mod cost;
mod exchange;
mod fill;
mod heap;
mod launch_control;
mod load_store;
mod matrix_transfer;
mod mbarrier;
mod mma_sync;
mod multiple;
mod operand;
mod port;
mod print;
mod register_pool;
mod signal;
mod sparse;
mod special;
mod stack;
mod tcgen05;
mod thread_async;
mod tma;
mod wgmma;
mod wmma;

use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::{Op, Program};

pub use self::alu::Alu;
pub use self::barrier::Barriers;
pub use self::launch_control::{Backlog, Responses};
use self::operand::Operands;
pub use self::port::Port;
use self::register_pool::RegisterPools;
use self::signal::HeldSignals;
use self::wgmma::Warpgroups;
use super::events::{Event, Observer};
use super::machine::{Flow, Issue, Wait, warps_per_block};
use crate::{Fault, Kind};

/// The state of one cluster's units.
pub struct Units {
    pub barriers: Barriers,
    pub registers: RegisterPools,
    pub responses: Responses,
    pub signals: HeldSignals,
    /// Whether a warp has looked at something that another cluster can change.
    pub has_looked_outside: bool,
    /// Whether lanes have run ahead of their warp.
    pub has_run_ahead: bool,
    /// The instructions of the issuing warp's [partners](Issue::partners), each with its lanes.
    pub partners: Vec<(usize, u32)>,
    warpgroups: Warpgroups,
    operands: Operands,
    /// How often a clock has been read.
    clock: u32,
    /// Space for one copy's data on its way.
    staging: Vec<u8>,
}

impl Units {
    pub fn new(program: &Program) -> Units {
        let shape = &program.shape;
        let (blocks, warps) = (shape.blocks_per_cluster() as usize, warps_per_block(shape));
        Units {
            barriers: Barriers::new(blocks, warps),
            registers: RegisterPools::new(program),
            responses: Responses::default(),
            signals: HeldSignals::default(),
            has_looked_outside: false,
            has_run_ahead: false,
            partners: Vec::new(),
            warpgroups: Warpgroups::new(blocks * warps),
            operands: Operands::default(),
            clock: 0,
            staging: Vec::new(),
        }
    }

    #[inline(never)]
    pub fn execute(
        &mut self,
        op: &Op,
        warp: &mut Issue,
        port: &mut Port<impl Observer>,
        backlog: &mut Backlog,
        printed: &mut String,
    ) -> Result<Flow, Fault> {
        *port.steps += cost::of_instruction(op, warp.mask.lanes);
        self.has_looked_outside |= match op {
            Op::Memory(op) => op.synchronization().is_some_and(|it| it.1) && op.may_communicate(),
            op => matches!(op, Op::TryCancel { .. }),
        };
        let Units { barriers, responses, signals, warpgroups, operands, clock, staging, .. } = self;
        match op {
            Op::Alu { .. } | Op::Branch { .. } => unreachable!("the scheduler runs these"),
            &Op::Special { dst, which } => special::read(which, dst, warp, port.program, clock),
            Op::Exit => return Ok(Flow::Exit),
            Op::Trap { message } => return Err(Fault::new(Kind::Assertion, message.to_string())),
            &Op::RequireMultiple { value, of, claim } => multiple::require(value, of, claim, warp)?,
            &Op::SetRegisters { count, increases } => {
                return self.registers.set(count, increases, warp);
            }
            Op::Print { format, arguments } => print::print(format, arguments, warp, printed)?,
            Op::PrintFromMemory(operands) => print::vprintf(*operands, warp, port, printed)?,
            Op::FailAssertion(operands) => return Err(print::assertion(*operands, warp, port)?),
            Op::Unsupported { what } => return Err(Fault::unsupported(&**what)),
            // Every access takes effect at once, so a fence has nothing to do.
            Op::Fence(Fence::TensorMapAcquire(map)) => {
                for lane in warp.lanes() {
                    // It reads nothing, and CUTLASS's idle warps give it a null pointer.
                    let Ok(at) = port.pointer(warp, map, lane) else { continue };
                    port.emit(Event::TensorMapAcquired { warp: warp.actor, at });
                }
            }
            &Op::Fence(fence) => port.emit(Event::Fence { warp: warp.actor, fence }),
            Op::Memory(op) if signals.holds_back(op, warp, port) => {
                return Ok(Flow::Blocked(Wait::Signal));
            }
            Op::Memory(op) => return load_store::execute(op, warp, port),
            Op::Fill(op) => fill::execute(op, warp, port)?,
            Op::Stack(op) => stack::execute(op, warp, port)?,
            &Op::Heap(op) => heap::execute(op, warp, port)?,
            Op::Caveat(_) => {}
            Op::Warp(_) if warp.partners != 0 => {
                exchange::execute_apart(&self.partners, warp, port)
            }
            Op::Warp(op) => return exchange::execute(op, warp, port),
            Op::Barrier(op) => return barriers.execute(op, &self.partners, warp, port),
            Op::Mbarrier(op) => return mbarrier::execute(op, warp, port),
            Op::ThreadAsync(op) => thread_async::execute(op, warp, port)?,
            Op::Tma(op) => tma::execute(op, warp, port, staging)?,
            Op::MmaSync(op) => return mma_sync::execute(op, warp, port, operands),
            Op::WmmaAccess(op) => return wmma::begin_access(op, warp),
            Op::Wgmma(op) => return warpgroups.execute(op, warp, port, operands),
            Op::Tcgen05(op) => return tcgen05::execute(op, warp, port, operands, staging),
            Op::TryCancel { response, mbarrier, multicast } => {
                responses.try_cancel([response, mbarrier], *multicast, warp, port, backlog)?
            }
        }
        Ok(Flow::Next)
    }
}
