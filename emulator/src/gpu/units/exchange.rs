//! `shfl.sync`, `vote.sync`, `redux.sync`, `match.sync`, `elect.sync` and `bar.warp.sync`.

use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::warp::WarpOp;

use super::Port;
use crate::Fault;
use crate::gpu::events::{Move, Observer};
use crate::gpu::machine::{Flow, Issue, Route, illegal, members};

pub fn execute(
    op: &WarpOp,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    // Groups of lanes may each name their own members.
    let groups = *warp.registers.words(op.members());
    let included = (0..LANES).fold(0, |all, lane| all | (groups[lane] & (1 << lane)));
    if let Some(lane) = members(warp.mask.lanes & !included).next() {
        return Err(left_out(op, lane, groups[lane]));
    }
    if let Some(blocked) = warp.await_lanes(warp.lanes().fold(0, |all, lane| all | groups[lane])) {
        return Ok(blocked);
    }
    let present = groups.map(|group| group & warp.mask.lanes);
    let (by, lanes) = (warp.access(Route::Generic), warp.mask.lanes);
    match *op {
        WarpOp::Shuffle { mode, dst, in_range, value, lane, bounds, .. } => {
            let [values, operands, bounds] =
                [value, lane, bounds].map(|reg| *warp.registers.words(reg));
            let sources: [_; LANES] =
                std::array::from_fn(|own| mode.source(own as u32, operands[own], bounds[own]));
            let is_stray =
                |&own: &usize| sources[own].is_some_and(|it| present[own] >> it & 1 == 0);
            let strays = match present.iter().fold(u32::MAX, |all, group| all & group) {
                u32::MAX => 0,
                _ => members(lanes).filter(is_stray).fold(0, |all, own| all | (1 << own)),
            };
            port.moved(
                by,
                Move::Shuffle { dst, in_range, value, lanes, sources: &sources, strays },
            );
            warp.set_result(
                dst,
                std::array::from_fn(|own| {
                    values[sources[own].map_or(own, |source| source as usize)]
                }),
            );
            warp.set_result(in_range, sources.map(|source| source.is_some().into()));
        }
        WarpOp::Ballot { dst, predicate, .. } => {
            let truths = warp.registers.truths(predicate);
            warp.set_result(dst, present.map(|group| group & truths));
        }
        WarpOp::Reduce { op, dst, value, .. } => {
            let values = *warp.registers.words(value);
            let reduce = |group| {
                let values = members(group).map(|lane| u64::from(values[lane]));
                values.reduce(|a, b| op.eval(a, b, a)).unwrap_or(0) as u32
            };
            let first = reduce(present[0]);
            port.moved(by, Move::Combine { dst, value, lanes, groups: &present });
            warp.set_result(
                dst,
                present.map(|group| if group == present[0] { first } else { reduce(group) }),
            );
        }
        WarpOp::Match { dst, value, .. } => {
            let values = warp.registers.wide(value);
            let equals = |own: usize| {
                let equal = members(present[own]).filter(|&lane| values[lane] == values[own]);
                equal.fold(0, |all, lane| all | (1 << lane))
            };
            port.moved(by, Move::Combine { dst, value, lanes, groups: &present });
            warp.set_result(dst, std::array::from_fn(equals));
        }
        WarpOp::Elect { leader, is_leader, .. } => {
            let leaders = present.map(u32::trailing_zeros);
            warp.set_result(leader, leaders);
            warp.set_result(
                is_leader,
                std::array::from_fn(|lane| (leaders[lane] == lane as u32).into()),
            );
        }
        WarpOp::Sync { .. } => {}
    }
    Ok(Flow::Next)
}

#[cold]
fn left_out(op: &WarpOp, lane: usize, mask: u32) -> Fault {
    let what = match op {
        WarpOp::Shuffle { .. } => "a shuffle",
        WarpOp::Ballot { .. } | WarpOp::Match { .. } => "a vote or match",
        WarpOp::Reduce { .. } => "a `redux.sync`",
        WarpOp::Elect { .. } => "an `elect.sync`",
        WarpOp::Sync { .. } => "a `bar.warp.sync`",
    };
    illegal(format!("lane {lane} executes {what} whose mask {mask:#010x} leaves it out"))
        .with_help("name every lane that executes it in the mask, or branch round it in the others")
}
