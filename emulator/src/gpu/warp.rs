//! A warp, and how its lanes diverge and meet again.
//!
//! Lanes that are at the same instruction form a path. The path that is furthest behind runs, so
//! the others wait for it where control flow joins. They run ahead only when nothing else helps,
//! which is the independent progress that PTX promises.

use std::mem::discriminant;

use tilesim_isa::gpu::barrier::BarrierOp;
use tilesim_isa::gpu::tcgen05::Tcgen05Op;
use tilesim_isa::gpu::warp::WarpOp;
use tilesim_isa::gpu::{Guard, Instruction, LANES, Op, Program};

use super::limits::warps_per_block;
use super::registers::Registers;
use super::step::{Context, Flow, Step, Wait};
use crate::{Actor, Fault, Stop};

/// A path gives way after this many jumps backwards, so that a loop cannot starve other warps.
/// One that polls global memory gives way at the first.
const LOOPS_PER_TURN: u32 = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Path {
    pub pc: usize,
    pub lanes: u32,
    /// What blocks it, or what it last polled in vain.
    pub wait: Option<Wait>,
    /// Whether it has had its turn in this round.
    rests: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Warp {
    /// Ordered by `pc`, which no two share.
    pub paths: Vec<Path>,
    /// The rank of its block in the cluster.
    pub block: usize,
    pub block_id: [u32; 3],
    /// Its number in the block.
    pub index: usize,
    registers: Registers,
}

impl Warp {
    pub fn new(program: &Program, block: usize, block_id: [u32; 3], index: usize) -> Warp {
        let threads = (program.shape.threads_per_block() as usize - index * LANES).min(LANES);
        let start = Path { pc: 0, lanes: u32::MAX >> (LANES - threads), wait: None, rests: false };
        Warp { paths: vec![start], block, block_id, index, registers: Registers::new(program) }
    }

    pub fn actor(&self) -> Actor {
        Actor::Warp { block: self.block_id, warp: self.index as u32 }
    }

    pub fn has_exited(&self) -> bool {
        self.paths.is_empty()
    }

    /// Returns whether any instruction was completed.
    pub fn take_turn(&mut self, context: &mut Context, runs_ahead: bool) -> Result<bool, Stop> {
        let (mut moved, mut loops) = (false, 0);
        self.paths.iter_mut().for_each(|path| (path.rests, path.wait) = (false, None));
        while let Some(at) = self.paths.iter().position(|path| !path.rests)
            && (at == 0 || runs_ahead)
        {
            let mut path = self.paths.remove(at);
            let (start, others) =
                (path.pc, self.paths.iter().fold(0, |lanes, other| lanes | other.lanes));
            let partners = self.partners(context.program, &path)?;
            let next = self.paths.get(at).map_or(usize::MAX, |next| next.pc);
            let meeting = if partners == 0 { next } else { start + 1 };
            let (flow, active) = self.run(&mut path, [others, partners], meeting, context)?;
            context.units.steps += (path.pc - start) as u64 + 1;
            if partners != 0 && path.pc != start {
                let met: Vec<_> =
                    self.paths.extract_if(.., |other| other.lanes & partners != 0).collect();
                met.into_iter()
                    .for_each(|other| self.add(Path { pc: other.pc + 1, wait: None, ..other }));
            }
            moved |= path.pc != start || !matches!(flow, Flow::Blocked(_));
            match flow {
                Flow::Blocked(wait) => self.add(Path { wait: Some(wait), rests: true, ..path }),
                Flow::Yield => self.add(Path { rests: true, ..path }),
                Flow::Jump(target) => {
                    loops += u32::from(target <= path.pc);
                    let actor = self.block * warps_per_block(&context.program.shape) + self.index;
                    let rests = target <= path.pc
                        && (loops >= LOOPS_PER_TURN || context.memory.is_polling(actor));
                    self.add(Path { pc: target, lanes: active, rests, ..path.clone() });
                    self.add(Path { pc: path.pc + 1, lanes: path.lanes & !active, ..path });
                }
                Flow::Exit => {
                    self.add(Path { pc: path.pc + 1, lanes: path.lanes & !active, ..path });
                    if self.has_exited() {
                        context.units.barriers.exit(self.block, self.index);
                    }
                }
                Flow::Next | Flow::Polled(_) => self.add(path),
            }
        }
        Ok(moved)
    }

    /// The lanes of other paths that `path` meets without sharing its instruction: `bar.warp.sync`
    /// and an unaligned barrier let each branch have its own.
    #[inline]
    fn partners(&self, program: &Program, path: &Path) -> Result<u32, Stop> {
        if self.paths.is_empty() || !program.is_ptx {
            return Ok(0);
        }
        let meeting = |path: &Path| {
            let instruction = program.instructions.get(path.pc).filter(|it| it.guard.is_none())?;
            let value = |reg| self.registers.get(reg, path.lanes.trailing_zeros() as usize);
            match &instruction.op {
                Op::Warp(op) => Some((
                    Ok(discriminant(op)),
                    value(op.members()),
                    matches!(op, WarpOp::Sync { .. }),
                )),
                Op::Barrier(op @ BarrierOp::Named { id, waits, count, aligned: false, .. }) => {
                    Some((
                        Err(discriminant(op)),
                        2 * value(*id) + u64::from(*waits),
                        count.is_none(),
                    ))
                }
                Op::Barrier(op @ (BarrierOp::ClusterArrive { .. } | BarrierOp::ClusterWait)) => {
                    Some((Err(discriminant(op)), 0, true))
                }
                _ => None,
            }
        };
        let Some(own @ (kind, members, has_no_result)) = meeting(path) else { return Ok(0) };
        let members = if kind.is_ok() { members as u32 } else { u32::MAX };
        let met = self
            .paths
            .iter()
            .filter(|other| other.lanes & !members == 0 && meeting(other) == Some(own));
        let lanes = met.fold(0, |lanes, other| lanes | other.lanes);
        // Otherwise they would wait for each other, which looks like the kernel's fault.
        let is_stuck = self.paths.iter().all(|other| {
            other.lanes & members & !lanes == 0
                && (other.lanes & lanes == 0 || other.wait.is_some())
        });
        match (has_no_result, lanes != 0 && is_stuck) {
            (true, _) => Ok(lanes),
            (false, false) => Ok(0),
            (false, true) => {
                Err(Fault::unsupported("lanes that exchange values from different instructions")
                    .at(&program.sites[program.instructions[path.pc].site], self.actor()))
            }
        }
    }

    /// Runs straight on, up to `meeting` or an instruction that ends otherwise than by the next.
    /// Returns how that one ended, and for which lanes.
    fn run(
        &mut self,
        path: &mut Path,
        [others, partners]: [u32; 2],
        meeting: usize,
        context: &mut Context,
    ) -> Result<(Flow, u32), Stop> {
        let (program, actor, start) = (context.program, self.actor(), path.pc);
        let is_probed = context.memory.probed().is_some();
        let mut step = Step::new(
            context,
            &mut self.registers,
            self.block,
            self.block_id,
            self.index,
            path.lanes | others,
        );
        step.partners = partners;
        let is_watched = is_probed || step.units.lanes.is_some();
        while path.pc < meeting {
            let Some(instruction) = program.instructions.get(path.pc) else {
                return Ok((Flow::Exit, path.lanes));
            };
            let active = match instruction.guard {
                Some(Guard { predicate, negated: true }) => {
                    path.lanes & !step.registers.truths(predicate)
                }
                Some(Guard { predicate, .. }) => path.lanes & step.registers.truths(predicate),
                None => path.lanes,
            };
            if !step.registers.taints.is_empty() {
                step.follow_taints(instruction, path.lanes, active);
            }
            if active != 0 {
                // A chip's warps run side by side and its units take a while, so the other warps
                // get to catch up before one starts a copy or signals an MMA's end.
                let is_slow = match &instruction.op {
                    Op::Tcgen05(op) => matches!(**op, Tcgen05Op::Commit { .. }),
                    op => matches!(op, Op::Tma(_)),
                };
                if is_slow && path.pc != start {
                    return Ok((Flow::Yield, active));
                }
                if is_watched {
                    step.before_watched(path.pc, instruction, active)?;
                }
                let ended = step.execute(instruction, active);
                if is_watched {
                    step.after_watched(path.pc, instruction, &ended)?;
                }
                match ended {
                    Ok(Flow::Next) => step.retire(path.pc, instruction),
                    Ok(Flow::Polled(wait)) => path.wait = Some(wait),
                    Ok(flow) => return Ok((flow, active)),
                    Err(fault) => return Err(fault.at(&program.sites[instruction.site], actor)),
                }
            }
            path.pc += 1;
        }
        Ok((Flow::Next, path.lanes))
    }

    fn add(&mut self, path: Path) {
        match self.paths.binary_search_by_key(&path.pc, |other| other.pc) {
            _ if path.lanes == 0 => {}
            Ok(at) => self.paths[at] = Path { lanes: self.paths[at].lanes | path.lanes, ..path },
            Err(at) => self.paths.insert(at, path),
        }
    }
}

impl Step<'_, '_> {
    #[inline(never)]
    fn before_watched(
        &mut self,
        pc: usize,
        instruction: &Instruction,
        active: u32,
    ) -> Result<(), Stop> {
        if let Op::Memory(op) = &instruction.op {
            self.check_lanes(pc, op, active);
        }
        if self.memory.probed().is_some() {
            self.before_probed(instruction, active)
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn after_watched(
        &mut self,
        pc: usize,
        instruction: &Instruction,
        ended: &Result<Flow, Fault>,
    ) -> Result<(), Stop> {
        if matches!(ended, Ok(Flow::Next)) && !matches!(instruction.op, Op::Alu { .. }) {
            self.order_lanes(pc, &instruction.op);
        }
        if self.memory.probed().is_some() {
            self.after_probed(instruction.site, ended)
        } else {
            Ok(())
        }
    }
}
