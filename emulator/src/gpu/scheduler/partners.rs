//! Lanes of one warp that meet without sharing an instruction. From sm_70 on, each branch may have
//! its own shuffle, vote, `bar.warp.sync` or unaligned barrier (9.7.9.6, 9.7.13.1).

use std::mem::discriminant;

use tilesim_isa::gpu::barrier::BarrierOp;
use tilesim_isa::gpu::warp::WarpOp;
use tilesim_isa::gpu::{LANES, Op, Program};

use crate::gpu::machine::{Path, Warp, members};

/// Lists the instructions at which the lanes of other paths wait for `path`, and returns those lanes.
#[inline]
pub fn find(warp: &Warp, program: &Program, path: &Path, found: &mut Vec<(usize, u32)>) -> u32 {
    found.clear();
    if warp.paths.is_empty() || !program.is_ptx {
        return 0;
    }
    let op_at =
        |path: &Path| Some(&program.instructions.get(path.pc).filter(|it| it.guard.is_none())?.op);
    match op_at(path) {
        Some(Op::Warp(own)) => {
            let alike = warp.paths.iter().filter_map(|other| match op_at(other)? {
                Op::Warp(op) if are_alike(own, op) => Some((other, op)),
                _ => None,
            });
            let named =
                alike.clone().next().and_then(|_| named_lanes(warp, (path, own), alike.clone()));
            let parts = alike.map(|(other, _)| (other.pc, other.lanes & named.unwrap_or(0)));
            found.extend(parts.filter(|part| part.1 != 0));
        }
        Some(Op::Barrier(_)) => {
            let barrier = |path: &Path| match op_at(path)? {
                Op::Barrier(op @ BarrierOp::Named { id, waits, count, aligned: false, .. }) => {
                    let id = warp.registers.get(*id, path.lanes.trailing_zeros() as usize);
                    Some((discriminant(op), id, *waits, count.is_some()))
                }
                Op::Barrier(op @ (BarrierOp::ClusterArrive { .. } | BarrierOp::ClusterWait)) => {
                    Some((discriminant(op), 0, false, false))
                }
                _ => None,
            };
            let own = barrier(path);
            let alike = warp.paths.iter().filter(|other| own.is_some() && barrier(other) == own);
            found.extend(alike.map(|other| (other.pc, other.lanes)));
        }
        _ => {}
    }
    found.iter().fold(0, |lanes, part| lanes | part.1)
}

/// Moves the partners past their instructions.
pub fn advance(warp: &mut Warp, partners: &[(usize, u32)]) {
    let lanes = partners.iter().fold(0, |lanes, part| lanes | part.1);
    let past =
        |path: &Path| Path { pc: path.pc + 1, lanes: path.lanes & lanes, wait: None, ..*path };
    let moved = Vec::from_iter(warp.paths.iter().map(past));
    warp.paths.retain_mut(|path| {
        path.lanes &= !lanes;
        path.lanes != 0
    });
    moved.into_iter().for_each(|path| warp.add(path));
}

/// Whether they have "the same qualifiers".
fn are_alike(one: &WarpOp, other: &WarpOp) -> bool {
    match (one, other) {
        (WarpOp::Shuffle { mode: one, .. }, WarpOp::Shuffle { mode: other, .. }) => one == other,
        (WarpOp::Reduce { op: one, .. }, WarpOp::Reduce { op: other, .. }) => one == other,
        _ => discriminant(one) == discriminant(other),
    }
}

/// All that the masks of `own` name, if each of them has come with the same mask or has exited.
fn named_lanes<'p>(
    warp: &Warp,
    own: (&'p Path, &'p WarpOp),
    others: impl Iterator<Item = (&'p Path, &'p WarpOp)>,
) -> Option<u32> {
    let mut masks = [0; LANES];
    for (path, op) in others.chain([own]) {
        members(path.lanes).for_each(|lane| masks[lane] = warp.registers.words(op.members())[lane]);
    }
    let live = warp.paths.iter().fold(own.0.lanes, |lanes, path| lanes | path.lanes);
    members(own.0.lanes).try_fold(0, |named, lane| {
        let mask = masks[lane];
        let is_whole =
            mask >> lane & 1 != 0 && members(mask & live).all(|other| masks[other] == mask);
        is_whole.then_some(named | mask)
    })
}
