//! What the checker works out once for a launch: its geometry, and which rules its program needs.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::mbarrier::MbarrierOp;
use tilesim_isa::gpu::memory::MemoryOp;
use tilesim_isa::gpu::semantics::{Ordering, Scope};
use tilesim_isa::gpu::{Op, Program, Uses};

use super::accumulators;
use super::dropped::Noted;
use super::spin::{self, Loop};
use super::trust::Trust;
use crate::check::Waivers;
use crate::gpu::machine::{ClusterId, warps_per_block};

pub struct Rules<'a> {
    pub program: &'a Program,
    pub waivers: Waivers,
    /// Whether lanes are told apart. Mosaic's authors deal in warpgroups, and its compiler in lanes.
    pub has_lanes: bool,
    pub warps_per_block: u32,
    /// The scopes at which the program releases or acquires, unless it does only one of the two.
    pub levels: Vec<Scope>,
    pub has_acquire_fence: bool,
    pub has_sequential_fence: bool,
    pub has_strong_read: bool,
    pub uses: Vec<Uses>,
    pub noted: Noted,
    /// By their places: the strong loads and atomics whose results are used, and those in tight loops.
    pub used_results: FxHashSet<usize>,
    pub polls: FxHashMap<usize, Loop>,
    /// Whether the try of a poll may be a release.
    pub has_releasing_poll: bool,
    /// The tests of mbarriers that do more than wait.
    pub busy_tests: FxHashSet<usize>,
    /// Whether all clusters run at once, so that any can wait for any other.
    pub is_all_resident: bool,
    pub trust: Trust,
}

impl<'a> Rules<'a> {
    pub fn new(program: &'a Program, waivers: Waivers, is_all_resident: bool) -> Rules<'a> {
        let ops = program.instructions.iter().map(|instruction| &instruction.op);
        let accesses = ops.clone().filter_map(|op| match op {
            Op::Memory(op) => op.synchronization(),
            _ => None,
        });
        let fences = ops.filter_map(|op| match *op {
            Op::Fence(Fence::Memory(semantics) | Fence::SharedMemory(semantics)) => Some(semantics),
            _ => None,
        });
        let all = accesses.clone().map(|access| access.0).chain(fences.clone());
        let all = Vec::from_iter(all.filter(|it| it.ordering.acquires() || it.ordering.releases()));
        let has_both = all.iter().any(|it| it.ordering.acquires())
            && all.iter().any(|it| it.ordering.releases());
        // A scope that has the same threads as a narrower one needs no level of its own.
        let level = |scope| match scope {
            Scope::System if program.device.count == 1 => Scope::Device,
            Scope::Cluster if program.shape.blocks_per_cluster() == 1 => Scope::Block,
            scope => scope,
        };
        let mut levels = Vec::from_iter(all.iter().filter(|_| has_both).map(|it| level(it.scope)));
        levels.sort_unstable();
        levels.dedup();
        let mut rules = Rules {
            program,
            used_results: FxHashSet::default(),
            polls: FxHashMap::default(),
            has_releasing_poll: false,
            busy_tests: FxHashSet::default(),
            is_all_resident,
            trust: Trust::default(),
            waivers,
            has_lanes: program.is_ptx,
            warps_per_block: warps_per_block(&program.shape) as u32,
            levels,
            has_acquire_fence: fences.clone().any(|it| it.ordering.acquires()),
            has_sequential_fence: fences.clone().any(|it| it.ordering == Ordering::Sequential),
            has_strong_read: accesses.clone().any(|access| access.1),
            uses: accumulators::uses(program),
            noted: if program.is_ptx { Noted::new(program) } else { Noted::default() },
        };
        let targets =
            FxHashSet::from_iter(program.instructions.iter().filter_map(|it| match it.op {
                Op::Branch { target } => Some(target as usize),
                _ => None,
            }));
        (0..program.instructions.len()).for_each(|pc| rules.study_wait(pc, &targets));
        let has_release_fence = fences.clone().any(|it| it.ordering.releases());
        rules.has_releasing_poll = rules.polls.keys().any(|&pc| {
            matches!(&program.instructions[pc].op, Op::Memory(MemoryOp::Atomic { transfer, .. })
                if has_release_fence || transfer.semantics.ordering.releases())
        });
        rules
    }

    /// Notes what an instruction that may wait for another thread does with its result.
    fn study_wait(&mut self, pc: usize, targets: &FxHashSet<usize>) {
        let program = self.program;
        match &program.instructions[pc].op {
            Op::Memory(op) if op.synchronization().is_some_and(|it| it.1) => {
                let results = program.instructions[pc].uses().writes;
                if results.into_iter().any(|reg| spin::is_live(program, pc + 1, reg)) {
                    let is_vector = matches!(op, MemoryOp::Load { transfer, .. } if transfer.bytes != transfer.element || transfer.bytes > 8);
                    self.used_results.insert(pc);
                    self.polls.extend(
                        Loop::at(program, pc, targets)
                            .filter(|_| !is_vector)
                            .map(|poll| (pc, poll)),
                    );
                }
            }
            Op::Mbarrier(mbarrier) => {
                let MbarrierOp::Test { done, .. } = mbarrier.op else { return };
                let constant = |reg| program.constants.iter().find(|it| it.0 == reg).map(|it| it.1);
                if !Loop::at(program, pc, targets)
                    .is_some_and(|it| it.repeats(program, [(done, 0)], constant))
                {
                    self.busy_tests.insert(pc);
                }
            }
            _ => {}
        }
    }

    pub fn warps_per_cluster(&self) -> u32 {
        self.program.shape.blocks_per_cluster() * self.warps_per_block
    }

    #[inline]
    pub fn block_of(&self, warp: u32) -> usize {
        (warp / self.warps_per_block) as usize
    }

    pub fn warps_of(&self, block: usize) -> Range<u32> {
        block as u32 * self.warps_per_block..(block as u32 + 1) * self.warps_per_block
    }

    /// A cluster's number among those of all devices. No launch runs long enough for it to wrap.
    pub fn number(&self, cluster: ClusterId) -> u32 {
        (cluster.number as u32).wrapping_mul(self.devices()).wrapping_add(cluster.device)
    }

    pub fn cluster(&self, number: u32) -> ClusterId {
        ClusterId { device: number % self.devices(), number: (number / self.devices()).into() }
    }

    fn devices(&self) -> u32 {
        self.program.device.count as u32
    }

    /// The narrowest scope that has two warps, each with its cluster.
    #[inline]
    pub fn distance(&self, [(cluster, warp), (other_cluster, other)]: [(u32, u32); 2]) -> Scope {
        if cluster == other_cluster {
            if self.block_of(warp) == self.block_of(other) { Scope::Block } else { Scope::Cluster }
        } else if cluster % self.devices() == other_cluster % self.devices() {
            Scope::Device
        } else {
            Scope::System
        }
    }

    /// The instance of a scope that has a warp.
    #[inline]
    pub fn domain(&self, level: Scope, cluster: u32, warp: u32) -> (Scope, u64) {
        let number = match level {
            Scope::Block => u64::from(cluster) << 32 | self.block_of(warp) as u64,
            Scope::Cluster => cluster.into(),
            Scope::Device => (cluster % self.devices()).into(),
            Scope::System => 0,
        };
        (level, number)
    }
}
