//! Exchanges between the lanes of a warp. `members` is PTX's `membermask`.

use super::Reg;
use super::alu::AluOp;
use super::register::Visitor;

#[derive(Clone, Debug, PartialEq)]
pub enum WarpOp {
    /// `shfl.sync` (9.7.9.6).
    Shuffle {
        mode: ShuffleMode,
        dst: Reg,
        in_range: Reg,
        value: Reg,
        lane: Reg,
        bounds: Reg,
        members: Reg,
    },
    /// `vote.sync.ballot`, from which the other votes follow.
    Ballot { dst: Reg, predicate: Reg, members: Reg },
    /// `redux.sync`: `op` of the members' values.
    Reduce { op: AluOp, dst: Reg, value: Reg, members: Reg },
    /// `match.any.sync`: the members that have the lane's own value.
    Match { dst: Reg, value: Reg, members: Reg },
    /// `elect.sync`: the lowest member leads.
    Elect { leader: Reg, is_leader: Reg, members: Reg },
    /// `bar.warp.sync`
    Sync { members: Reg },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShuffleMode {
    Up,
    Down,
    Butterfly,
    Index,
}

impl ShuffleMode {
    /// The lane that `own` reads, or `None` if that is out of range and it keeps its value.
    #[inline]
    pub fn source(self, own: u32, lane: u32, bounds: u32) -> Option<u32> {
        let (own, lane) = (own as i32, (lane & 31) as i32);
        let segment = ((bounds >> 8) & 31) as i32;
        let limit = (own & segment) | ((bounds & 31) as i32 & !segment);
        let source = match self {
            ShuffleMode::Up => own - lane,
            ShuffleMode::Down => own + lane,
            ShuffleMode::Butterfly => own ^ lane,
            ShuffleMode::Index => (own & segment) | (lane & !segment),
        };
        let in_range = if self == ShuffleMode::Up { source >= limit } else { source <= limit };
        in_range.then_some(source as u32)
    }
}

impl WarpOp {
    pub fn members(&self) -> Reg {
        let (WarpOp::Shuffle { members, .. }
        | WarpOp::Ballot { members, .. }
        | WarpOp::Reduce { members, .. }
        | WarpOp::Match { members, .. }
        | WarpOp::Elect { members, .. }
        | WarpOp::Sync { members }) = self;
        *members
    }

    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        match self {
            WarpOp::Shuffle { dst, in_range, value, lane, bounds, members, .. } => {
                v.reads([value, lane, bounds, members]).writes([dst, in_range])
            }
            WarpOp::Ballot { dst, predicate, members } => {
                v.reads([predicate, members]).writes([dst])
            }
            WarpOp::Reduce { dst, value, members, .. } | WarpOp::Match { dst, value, members } => {
                v.reads([value, members]).writes([dst])
            }
            WarpOp::Elect { leader, is_leader, members } => {
                v.reads([members]).writes([leader, is_leader])
            }
            WarpOp::Sync { members } => v.reads([members]),
        }
    }
}
