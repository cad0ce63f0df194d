//! One instruction of one warp: what it may use, and how it ends.

use std::ops::{Deref, DerefMut};

use tilesim_isa::SiteId;
use tilesim_isa::gpu::{Address, Instruction, LANES, Op, Program, Reg, Special, Uses};

use super::cluster::Units;
use super::launch_control::Backlog;
use super::limits::warps_per_block;
use super::memory::{Memory, Pointer, SharedPointer};
use super::order::Order;
use super::registers::{Registers, WriteMask};
use super::{alu, illegal, members};
use crate::gpu::access::{Access, Route};
use crate::{Fault, Kind};

pub(super) enum Flow {
    Next,
    Jump(usize),
    Exit,
    /// The instruction is left for the warp's next turn.
    Yield,
    /// The instruction is tried again in the warp's next turn.
    Blocked(Wait),
    /// It went on, having found that it would have to wait for this.
    Polled(Wait),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    Mbarrier {
        mbarrier: SharedPointer,
        parity: bool,
    },
    NamedBarrier(usize),
    ClusterBarrier,
    /// These lanes of the warp must come to the same instruction.
    Lanes(u32),
    /// The other warps must commit the `wgmma` group too.
    Warpgroup,
    /// The block's other warps must come to the start of the scope.
    Scope,
    TmemColumns(u32),
    PeerAllocation,
    /// Other clusters get their turns before this signal is sent.
    Signal,
}

/// What a cluster lends to its warps for a round.
pub(super) struct Context<'a> {
    pub program: &'a Program,
    pub memory: Memory<'a>,
    pub units: &'a mut Units,
    pub backlog: &'a mut Backlog,
    /// For each instruction, if the checker must follow registers; otherwise empty.
    pub uses: &'a [Uses],
    pub printed: &'a mut String,
}

pub(super) struct Step<'s, 'a> {
    context: &'s mut Context<'a>,
    pub registers: &'s mut Registers,
    /// The rank of the warp's block in the cluster.
    pub block: usize,
    block_id: [u32; 3],
    /// The warp's number in its block.
    pub warp: usize,
    /// The warp's number in its cluster.
    pub actor: u32,
    /// The lanes that have not exited.
    pub live: u32,
    /// Those that wait at another instruction, which meets this one.
    pub partners: u32,
    /// The lanes that execute the instruction.
    pub mask: WriteMask,
    site: SiteId,
}

impl<'a> Deref for Step<'_, 'a> {
    type Target = Context<'a>;

    fn deref(&self) -> &Context<'a> {
        self.context
    }
}

impl DerefMut for Step<'_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.context
    }
}

impl<'s, 'a> Step<'s, 'a> {
    pub fn new(
        context: &'s mut Context<'a>,
        registers: &'s mut Registers,
        block: usize,
        block_id: [u32; 3],
        warp: usize,
        live: u32,
    ) -> Self {
        let mask = WriteMask { lanes: live, is_whole: true };
        let actor = (block * warps_per_block(&context.program.shape) + warp) as u32;
        Step {
            actor,
            context,
            registers,
            block,
            block_id,
            warp,
            live,
            partners: 0,
            mask,
            site: SiteId::UNKNOWN,
        }
    }

    /// Lets the checker follow an instruction that has been executed.
    #[inline]
    pub fn retire(&mut self, pc: usize, instruction: &Instruction) {
        if let Some(uses) = self.context.uses.get(pc) {
            self.tell(|order, warp| order.follow_registers(warp, instruction, uses));
        }
    }

    /// Most instructions are arithmetic, which is spared the large stack frame of the others.
    #[inline(always)]
    pub fn execute(&mut self, instruction: &Instruction, active: u32) -> Result<Flow, Fault> {
        self.mask = WriteMask { lanes: active, is_whole: active == self.live };
        self.site = instruction.site;
        let Op::Alu { op, dst, src } = instruction.op else {
            return self.execute_in_unit(&instruction.op);
        };
        alu::execute(op, dst, src, self.registers, self.mask);
        Ok(Flow::Next)
    }

    #[inline(never)]
    fn execute_in_unit(&mut self, op: &Op) -> Result<Flow, Fault> {
        match op {
            Op::Alu { .. } => {}
            Op::Special { dst, which } => self.special(*dst, *which),
            Op::Branch { target } => return Ok(Flow::Jump(*target as usize)),
            Op::Exit => return Ok(Flow::Exit),
            Op::Trap { message } => return Err(Fault::new(Kind::Assertion, message.to_string())),
            Op::Print { format, arguments } => self.print(format, arguments)?,
            Op::PrintFromMemory(operands) => self.print_from_memory(*operands)?,
            Op::FailAssertion(operands) => return Err(self.failed_assertion(*operands)?),
            Op::Unsupported { what } => return Err(Fault::unsupported(&**what)),
            // Every access takes effect at once, so only the checker cares about a fence.
            Op::Fence(fence) => self.tell(|order, warp| {
                order.fence(warp, *fence);
                order.tick(warp);
            }),
            Op::Memory(op) if self.holds_back(op) => return Ok(Flow::Blocked(Wait::Signal)),
            Op::Memory(op) => return self.load_or_store(op),
            Op::Warp(op) => return Ok(self.exchange(op)),
            Op::Barrier(op) => return self.barrier(op),
            Op::Mbarrier(op) => return self.mbarrier(op),
            Op::ThreadAsync(op) => self.thread_async(op)?,
            Op::Tma(op) => return self.tma(op),
            Op::MmaSync(op) => return self.mma_sync(op),
            Op::Wgmma(op) => return self.wgmma(op),
            Op::Tcgen05(op) => return self.tcgen05(op),
            Op::TryCancel { response, mbarrier, multicast } => {
                return self.try_cancel(response, mbarrier, *multicast);
            }
        }
        Ok(Flow::Next)
    }

    fn special(&mut self, dst: Reg, which: Special) {
        let (block, warp) = (self.program.shape.block, self.warp);
        self.units.clock = self.units.clock.wrapping_add((which == Special::Clock).into());
        let words = std::array::from_fn(|lane| match which {
            Special::Clock => self.units.clock,
            Special::Multiprocessor => {
                let [x, y, z] = self.block_id.map(u64::from);
                let [width, height, _] = self.program.shape.grid.map(u64::from);
                let multiprocessors = u64::from(self.program.chip.multiprocessors);
                ((x + width * (y + height * z)) % multiprocessors) as u32
            }
            Special::ThreadId(axis) => {
                let below: u32 = block[..axis.into()].iter().product();
                (warp * LANES + lane) as u32 / below % block[usize::from(axis)]
            }
            Special::BlockId(axis) => self.block_id[usize::from(axis)],
            Special::LaneId => lane as u32,
            Special::ClusterRank => self.block as u32,
            Special::ActiveLanes => self.mask.lanes,
        });
        self.set_result(dst, words);
    }

    pub fn memory_and_registers(&mut self) -> (&mut Memory<'a>, &mut Registers) {
        (&mut self.context.memory, self.registers)
    }

    /// The lanes that execute the instruction.
    pub fn lanes(&self) -> impl Iterator<Item = usize> + use<> {
        members(self.mask.lanes)
    }

    pub fn first_lane(&self) -> usize {
        self.mask.lanes.trailing_zeros() as usize
    }

    pub fn access(&self, route: Route) -> Access {
        Access { actor: self.actor, route, atomic: false, site: self.site }
    }

    /// Tells the ordering checker, if there is one, what the warp does.
    #[inline]
    pub fn tell(&mut self, event: impl FnOnce(&mut Order, u32)) {
        if let Some(order) = self.context.memory.order() {
            event(order, self.actor);
        }
    }

    /// For an instruction that `lanes` must execute together: how it ends while some are missing.
    pub fn await_lanes(&self, lanes: u32) -> Option<Flow> {
        let missing = lanes & self.live & !(self.mask.lanes | self.partners);
        (missing != 0).then_some(Flow::Blocked(Wait::Lanes(missing)))
    }

    pub fn word(&self, reg: Reg, lane: usize) -> u32 {
        self.registers.words(reg)[lane]
    }

    /// An operand that must be the same in all the lanes.
    pub fn agreed(&self, reg: Reg, what: &str) -> Result<u64, Fault> {
        let value = self.registers.get(reg, self.first_lane());
        if self.registers.is_uniform(reg)
            || self.lanes().all(|lane| self.registers.get(reg, lane) == value)
        {
            return Ok(value);
        }
        Err(illegal(format!("{what} must be the same in every lane of the warp, but it differs")))
    }

    #[inline]
    pub fn pointer(&self, address: &Address, lane: usize) -> Result<Pointer, Fault> {
        self.memory.resolve(address, self.registers.get(address.base, lane), lane)
    }

    pub fn shared_pointer(&self, address: &Address, lane: usize) -> Result<SharedPointer, Fault> {
        match self.pointer(address, lane)? {
            Pointer::Shared(pointer) => Ok(pointer),
            _ => Err(illegal("the instruction needs an address in shared memory, but got another")),
        }
    }

    /// The ranks in a multicast mask.
    pub fn multicast_blocks(&self, mask: Reg, lane: usize) -> Result<u32, Fault> {
        let (mask, blocks) = (self.word(mask, lane), self.memory.blocks());
        if mask >> blocks != 0 {
            return Err(illegal(format!(
                "the multicast mask {mask:#b} names blocks outside the cluster of {blocks}"
            )));
        }
        Ok(mask)
    }
}
