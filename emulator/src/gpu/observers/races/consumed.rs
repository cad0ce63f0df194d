//! The loads from tensor memory that are over with no wait, because a store has taken their values.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::tcgen05::Tcgen05Op;
use tilesim_isa::gpu::{Op, Program};

use super::dataflow;
use super::lanes::ALL;

/// An older run of one load by one warp counts as over only once it is awaited.
const REMEMBERED_RUNS: usize = 8;

/// Instructions go by their places in the program, and times are those of the warp that issues them.
#[derive(Default)]
pub struct ConsumedLoads {
    /// For a `tcgen05.ld`, the `tcgen05.st`s that its values go into.
    stores: FxHashMap<usize, Vec<usize>>,
    /// For a warp, its loads that are neither awaited nor consumed, and when it issued each.
    pending: FxHashMap<u32, FxHashMap<usize, u32>>,
    /// For a warp and a load, when it was issued and when it was consumed.
    runs: FxHashMap<(u32, usize), VecDeque<[u32; 2]>>,
}

impl ConsumedLoads {
    pub fn load(&mut self, warp: u32, pc: usize, time: u32) {
        self.pending.entry(warp).or_default().insert(pc, time);
        // Two runs at one time leave one record, which must not pass for the earlier.
        if let Some(runs) = self.runs.get_mut(&(warp, pc)) {
            runs.retain(|run| run[0] != time);
        }
    }

    pub fn wait(&mut self, warp: u32) {
        if let Some(pending) = self.pending.get_mut(&warp) {
            pending.clear();
        }
    }

    pub fn store(&mut self, program: &Program, warp: u32, pc: usize, time: u32) {
        let Some(pending) = self.pending.get_mut(&warp) else { return };
        pending.retain(|&load, &mut issued| {
            let stores = self.stores.entry(load).or_insert_with(|| stores_fed_by(program, load));
            let is_consumed = stores.contains(&pc);
            if is_consumed {
                let runs = self.runs.entry((warp, load)).or_default();
                runs.truncate(REMEMBERED_RUNS - 1);
                runs.push_front([issued, time]);
            }
            !is_consumed
        });
    }

    /// When the warp issued the first store of values that are computed from this load.
    pub fn consumed_at(&self, warp: u32, pc: usize, issued: u32) -> Option<u32> {
        self.runs.get(&(warp, pc))?.iter().find(|run| run[0] == issued).map(|run| run[1])
    }
}

fn stores_fed_by(program: &Program, load: usize) -> Vec<usize> {
    let mut stores = Vec::new();
    let note = |pc: usize, _: Option<u32>| {
        if let Op::Tcgen05(op) = &program.instructions[pc].op
            && matches!(**op, Tcgen05Op::Store(_))
        {
            stores.push(pc);
        }
        false
    };
    dataflow::follow(program, load, ALL, |_| [ALL; 2], note);
    stores
}
