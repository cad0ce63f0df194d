//! `setmaxnreg`: the registers that a block's warps hand to each other (9.7.19.5).
//!
//! Only `ptxas` knows how many a thread starts with. The pool assumes the most that it could be,
//! which is the case in which an `inc` is likeliest to get what it asks for.

use tilesim_isa::gpu::{LANES, Program, RegisterBounds};

use crate::Fault;
use crate::gpu::machine::{Flow, Issue, Wait, illegal, warps_per_block};

const REGISTERS_PER_MULTIPROCESSOR: u32 = 1 << 16;
const MAX_PER_THREAD: u32 = 256;
/// A thread gets its registers in multiples of this.
const GRANULE: u32 = 8;

/// All counts are for one thread of a warp.
#[derive(Clone, Copy)]
struct Share {
    count: u32,
    /// Otherwise it is an upper bound.
    is_exact: bool,
}

pub struct RegisterPools {
    /// By the warp's number in the cluster.
    shares: Vec<Share>,
    /// By the block's rank.
    free: Vec<u32>,
}

impl RegisterPools {
    pub fn new(program: &Program) -> RegisterPools {
        let RegisterBounds { per_thread, resident_warps } = program.register_bounds;
        let (blocks, warps) = (program.shape.blocks_per_cluster(), warps_per_block(&program.shape));
        let fitting = |warps: u32| {
            let each = REGISTERS_PER_MULTIPROCESSOR / LANES as u32 / warps.max(1);
            (each / GRANULE * GRANULE).min(MAX_PER_THREAD)
        };
        let by_launch = fitting(warps as u32);
        let by_directives = resident_warps.map_or(by_launch, fitting).min(by_launch);
        let start = match per_thread.map(|it| it.min(MAX_PER_THREAD).next_multiple_of(GRANULE)) {
            Some(count) => Share { count: count.min(by_launch), is_exact: count <= by_directives },
            None => Share { count: by_directives, is_exact: false },
        };
        RegisterPools {
            shares: vec![start; blocks as usize * warps],
            free: vec![0; blocks as usize],
        }
    }

    pub fn set(&mut self, count: u32, increases: bool, warp: &Issue) -> Result<Flow, Fault> {
        if let Some(blocked) = warp.await_lanes(u32::MAX) {
            return Ok(blocked);
        }
        let (share, free) = (&mut self.shares[warp.actor as usize], &mut self.free[warp.block]);
        let held = share.count;
        if if increases { share.is_exact && count < held } else { count > held } {
            let (own, other, verb) =
                if increases { ("inc", "dec", "lower") } else { ("dec", "inc", "raise") };
            let bound = if share.is_exact { "" } else { "at most " };
            return Err(illegal(format!(
                "`setmaxnreg.{own}` asks for {count} registers for each thread, but each has {bound}{held}"
            ))
            .with_help(format!("only `setmaxnreg.{other}` can {verb} the count")));
        }
        let available = held + *free;
        if count > available {
            return Ok(Flow::Blocked(Wait::Registers { wanted: count, available }));
        }
        (*share, *free) = (Share { count, is_exact: true }, available - count);
        Ok(Flow::Next)
    }

    /// The manual does not say whether a warp that exits leaves its registers to the others. Here it does.
    pub fn exit(&mut self, block: usize, warp: usize) {
        self.free[block] += std::mem::take(&mut self.shares[warp].count);
    }
}
