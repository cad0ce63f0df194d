//! A warp's turn, in which its lanes diverge and reconverge.
//!
//! Lanes that are at the same instruction form a path. The path that is furthest behind runs, so
//! the others wait for it where control flow joins. They run ahead only when nothing else helps,
//! which is the independent progress that PTX promises.

use tilesim_isa::gpu::memory::MemoryOp;
use tilesim_isa::gpu::tcgen05::Tcgen05Op;
use tilesim_isa::gpu::{Instruction, Op};

use super::partners;
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Flow, Issue, Path, Warp, WriteMask, warps_per_block};
use crate::gpu::units::{Alu, Backlog, Port, Units};
use crate::{Actor, Stop};

/// A path gives way after this many jumps backwards, so that a loop cannot starve other warps.
/// One that polls global memory gives way at the first.
const LOOPS_PER_TURN: u32 = 16;

/// What a cluster lends to its warps for a round.
pub struct Round<'a, O> {
    pub port: Port<'a, O>,
    pub alu: &'a Alu<'a>,
    pub units: &'a mut Units,
    pub backlog: &'a mut Backlog,
    pub printed: &'a mut String,
    /// Whether the other warps may come between any instruction and a strong write.
    pub preempts: bool,
}

impl<O: Observer> Round<'_, O> {
    /// Returns whether any instruction was completed.
    pub fn take_turn(&mut self, warp: &mut Warp, runs_ahead: bool) -> Result<bool, Stop> {
        let (program, mut moved, mut loops) = (self.port.program, false, 0);
        let actor = warp.block * warps_per_block(&program.shape) + warp.index;
        warp.paths.iter_mut().for_each(|path| (path.rests, path.wait) = (false, None));
        while let Some(at) = warp.paths.iter().position(|path| !path.rests)
            && (at == 0 || runs_ahead)
        {
            self.units.has_run_ahead |= at != 0;
            let mut path = warp.paths.remove(at);
            let (start, partners) =
                (path.pc, partners::find(warp, program, &path, &mut self.units.partners));
            let next = warp.paths.get(at).map_or(usize::MAX, |next| next.pc);
            let mut issue = Issue {
                block: warp.block,
                block_id: warp.block_id,
                index: warp.index,
                actor: actor as u32,
                live: warp.paths.iter().fold(path.lanes, |lanes, other| lanes | other.lanes),
                partners,
                mask: WriteMask::ALL,
                pc: start,
                site: program.site,
                registers: &mut warp.registers,
            };
            let flow =
                self.run(&mut issue, &mut path, if partners == 0 { next } else { start + 1 })?;
            let active = issue.mask.lanes;
            *self.port.steps += (path.pc - start) as u64 + 1;
            if partners != 0 && path.pc != start {
                partners::advance(warp, &self.units.partners);
            }
            moved |= path.pc != start || !matches!(flow, Flow::Blocked(_));
            match flow {
                Flow::Blocked(wait) => warp.add(Path { wait: Some(wait), rests: true, ..path }),
                Flow::Yield => warp.add(Path { rests: true, ..path }),
                Flow::Jump(target) => {
                    loops += u32::from(target <= path.pc);
                    let rests = target <= path.pc
                        && (loops >= LOOPS_PER_TURN || self.port.cluster().is_polling(actor));
                    warp.add(Path { pc: target, lanes: active, rests, ..path.clone() });
                    warp.add(Path { pc: path.pc + 1, lanes: path.lanes & !active, ..path });
                }
                Flow::Exit => {
                    warp.add(Path { pc: path.pc + 1, lanes: path.lanes & !active, ..path });
                    if warp.has_exited() {
                        self.units.barriers.exit(warp.block, warp.index);
                        self.units.registers.exit(warp.block, actor);
                        self.port.emit(Event::WarpExited { block: warp.block, index: warp.index });
                    }
                }
                Flow::Next | Flow::Polled(_) => warp.add(path),
            }
        }
        Ok(moved)
    }

    /// Gives turns in `order` until a warp does something that another could notice, and returns its
    /// position. A warp that only waits is not charged for the turn. Notes whether any has `moved`.
    pub fn take_first_useful_turn(
        &mut self,
        warps: &mut [Warp],
        order: &[usize],
        moved: &mut bool,
    ) -> Result<Option<usize>, Stop> {
        for (position, &index) in order.iter().enumerate() {
            let (warp, steps, before) = (&mut warps[index], *self.port.steps, self.effects());
            // One that has looked at global memory in this round may be waiting, whatever else it does.
            if self.port.cluster().is_polling(index) {
                continue;
            }
            *moved |= self.take_turn(warp, false)?;
            // It may only have come up to an instruction before which it gives way.
            if self.effects() == before && warp.paths.first().is_some_and(|it| it.wait.is_none()) {
                *moved |= self.take_turn(warp, false)?;
            }
            if self.effects() != before {
                return Ok(Some(position));
            }
            *self.port.steps = steps;
        }
        Ok(None)
    }

    fn effects(&self) -> [u64; 4] {
        let (memory, Units { barriers, signals, .. }) = (self.port.cluster(), &*self.units);
        [memory.version(), memory.mbarriers.version(), barriers.events(), signals.is_any_new.into()]
    }

    /// Runs straight on, up to `end` or an instruction that ends otherwise than by the next. Returns
    /// how that one ended, for the lanes that it leaves in the warp's mask.
    fn run(&mut self, warp: &mut Issue, path: &mut Path, end: usize) -> Result<Flow, Stop> {
        let (instructions, start) = (&self.port.program.instructions, path.pc);
        let mut is_followed = self.port.observer.follows_every_instruction(warp.actor);
        while path.pc < end {
            let Some(instruction) = instructions.get(path.pc) else {
                warp.mask.lanes = path.lanes;
                return Ok(Flow::Exit);
            };
            // Most instructions are arithmetic, which is spared the events of the others.
            if let Op::Alu { dst, src: [a, b, c], .. } = instruction.op
                && !(is_followed
                    && self.port.observer.follows_arithmetic(warp.actor, [dst, a, b, c]))
            {
                let end = if is_followed { path.pc + 1 } else { end };
                path.pc = self.alu.run(path.pc, end, path.lanes, warp, self.port.observer);
                continue;
            }
            let active = warp.registers.guarded(instruction.guard, path.lanes);
            let mask = WriteMask { lanes: active, is_whole: active == warp.live };
            match instruction.op {
                _ if active == 0 && !is_followed => {}
                ref op
                    if active != 0
                        && path.pc != start
                        && (is_slow(op) || self.preempts && is_strong_write(op)) =>
                {
                    return Ok(Flow::Yield);
                }
                _ => {
                    (warp.mask, warp.pc, warp.site) = (mask, path.pc, instruction.site);
                    match self.execute(warp, instruction, path.lanes)? {
                        Flow::Next => {}
                        Flow::Polled(wait) => path.wait = Some(wait),
                        flow => return Ok(flow),
                    }
                    is_followed = self.port.observer.follows_every_instruction(warp.actor);
                }
            }
            path.pc += 1;
        }
        Ok(Flow::Next)
    }

    /// `lanes` have reached the instruction.
    #[inline(always)]
    fn execute(
        &mut self,
        warp: &mut Issue,
        instruction: &Instruction,
        lanes: u32,
    ) -> Result<Flow, Stop> {
        let (memory, observer) = self.port.split();
        observer.observe(&Event::Reached { warp, instruction, lanes, memory });
        if warp.mask.lanes == 0 {
            return Ok(Flow::Next);
        }
        observer.checkpoint(warp, memory)?;
        let flow = match instruction.op {
            Op::Alu { .. } => {
                self.alu.run(warp.pc, warp.pc + 1, lanes, warp, observer);
                Ok(Flow::Next)
            }
            Op::Branch { target } => Ok(Flow::Jump(target as usize)),
            ref op => self.units.execute(op, warp, &mut self.port, self.backlog, self.printed),
        };
        let (memory, observer) = self.port.split();
        observer.observe(&Event::Ended { warp, instruction, flow: &flow });
        observer.checkpoint(warp, memory)?;
        flow.map_err(|fault| {
            let actor = Actor::Warp { block: warp.block_id, warp: warp.index as u32 };
            fault.at(&memory.program.sites[warp.site], actor)
        })
    }
}

/// A chip's warps run side by side and its units take a while, so the other warps get to catch up
/// before one starts a copy or signals an MMA's end.
fn is_slow(op: &Op) -> bool {
    match op {
        Op::Tcgen05(op) => matches!(**op, Tcgen05Op::Commit { .. }),
        op => matches!(op, Op::Tma(_)),
    }
}

fn is_strong_write(op: &Op) -> bool {
    let Op::Memory(op) = op else { return false };
    matches!(op, MemoryOp::Store { transfer, .. } | MemoryOp::Atomic { transfer, .. } | MemoryOp::WideAtomic { transfer, .. } if transfer.is_strong())
}
