//! `shfl.sync`, `vote.sync`, `redux.sync`, `match.sync`, `elect.sync` and `bar.warp.sync`.

use tilesim_isa::gpu::warp::WarpOp;
use tilesim_isa::gpu::{LANES, Reg};

use super::members;
use super::registers::Lanes;
use super::step::{Flow, Step};

impl Step<'_, '_> {
    pub(super) fn exchange(&mut self, op: &WarpOp) -> Flow {
        // Groups of lanes may each name their own members.
        let groups = *self.registers.words(op.members());
        if let Some(blocked) =
            self.await_lanes(self.lanes().fold(0, |all, lane| all | groups[lane]))
        {
            return blocked;
        }
        let present = groups.map(|group| group & self.mask.lanes);
        match *op {
            WarpOp::Shuffle { mode, dst, in_range, value, lane, bounds, .. } => {
                let [values, lanes, bounds] =
                    [value, lane, bounds].map(|reg| *self.registers.words(reg));
                let sources: [_; LANES] =
                    std::array::from_fn(|own| mode.source(own as u32, lanes[own], bounds[own]));
                self.follow_shuffle([dst, in_range, value], &sources);
                self.set_result(
                    dst,
                    std::array::from_fn(|own| {
                        values[sources[own].map_or(own, |source| source as usize)]
                    }),
                );
                self.set_result(in_range, sources.map(|source| source.is_some().into()));
            }
            WarpOp::Ballot { dst, predicate, .. } => {
                let truths = self.registers.truths(predicate);
                self.set_result(dst, present.map(|group| group & truths));
            }
            WarpOp::Reduce { op, dst, value, .. } => {
                let values = *self.registers.words(value);
                let reduce = |group| {
                    let values = members(group).map(|lane| u64::from(values[lane]));
                    values.reduce(|a, b| op.eval(a, b, a)).unwrap_or(0) as u32
                };
                let first = reduce(present[0]);
                self.follow_group(dst, value, &present);
                self.set_result(
                    dst,
                    present.map(|group| if group == present[0] { first } else { reduce(group) }),
                );
            }
            WarpOp::Match { dst, value, .. } => {
                let values = self.registers.wide(value);
                let equals = |own: usize| {
                    let equal = members(present[own]).filter(|&lane| values[lane] == values[own]);
                    equal.fold(0, |all, lane| all | (1 << lane))
                };
                self.follow_group(dst, value, &present);
                self.set_result(dst, std::array::from_fn(equals));
            }
            WarpOp::Elect { leader, is_leader, .. } => {
                let leaders = present.map(u32::trailing_zeros);
                self.set_result(leader, leaders);
                self.set_result(
                    is_leader,
                    std::array::from_fn(|lane| (leaders[lane] == lane as u32).into()),
                );
            }
            WarpOp::Sync { .. } => {}
        }
        Flow::Next
    }

    /// An exchange is how a kernel makes a value uniform, so it pays to look.
    pub(super) fn set_result(&mut self, dst: Reg, words: Lanes) {
        self.registers.set_words(dst, self.mask, &words);
        self.registers.notice_uniform(dst);
    }
}
