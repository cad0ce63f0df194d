//! `shfl.sync`, `vote.sync`, `redux.sync`, `match.sync`, `elect.sync` and `bar.warp.sync`.

use multiversion::multiversion;
use tilesim_isa::gpu::warp::{ShuffleMode, WarpOp};
use tilesim_isa::gpu::{LANES, Op, Reg, Role};

use super::Port;
use crate::Fault;
use crate::gpu::events::{Move, Observer};
use crate::gpu::machine::{Flow, Issue, Lanes, Registers, Route, WriteMask, illegal, members};

pub fn execute(
    op: &WarpOp,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    // Groups of lanes may each name their own members.
    let groups = *warp.registers.words(op.members());
    let (included, named) = match warp.registers.is_uniform(op.members()) {
        true => (groups[0], groups[0]),
        false => warp.lanes().fold((0, 0), |(included, named), lane| {
            (included | (groups[lane] & (1 << lane)), named | groups[lane])
        }),
    };
    if let Some(lane) = members(warp.mask.lanes & !included).next() {
        return Err(left_out(op, lane, groups[lane]));
    }
    if let Some(blocked) = warp.await_lanes(named) {
        return Ok(blocked);
    }
    let by = warp.access(Route::Generic);
    exchange(op, warp, |data| port.moved(by, data));
    Ok(Flow::Next)
}

/// For lanes that meet at like instructions of different branches, and are all there. Their operands
/// are gathered into registers for one such instruction, and its results are handed back.
#[cold]
pub fn execute_apart(partners: &[(usize, u32)], warp: &mut Issue, port: &mut Port<impl Observer>) {
    let (instructions, by) = (&port.program.instructions, warp.access(Route::Generic));
    let (mut common, mut slots) = (instructions[warp.pc].clone(), 0);
    common.visit_registers(|reg, role| {
        (*reg, slots) = (Reg::new(slots, role == Role::Read), slots + 2)
    });
    let Op::Warp(op) = &common.op else { return };
    let parts = partners.iter().copied().chain([(warp.pc, warp.mask.lanes)]);
    let parts = Vec::from_iter(parts.map(|(pc, lanes)| (instructions[pc].uses(), lanes)));
    let (gathered, mut registers) = (common.uses(), Registers::zeroed(slots as usize));
    for (own, lanes) in &parts {
        for (&from, &to) in own.reads.iter().zip(&gathered.reads) {
            members(*lanes)
                .for_each(|lane| registers.set(to, lane, warp.registers.get(from, lane)));
        }
    }
    let (lanes, mut shuffled, mut combined) = (warp.mask.lanes | warp.partners, None, [0; LANES]);
    let mask = WriteMask { lanes, is_whole: false };
    let mut all = Issue { registers: &mut registers, mask, ..*warp };
    exchange(op, &mut all, |data| match data {
        Move::Shuffle { sources, strays, .. } => shuffled = Some((*sources, strays)),
        Move::Combine { groups, .. } => combined = *groups,
        _ => {}
    });
    // The value that is exchanged is the first that an instruction reads.
    let values = || parts.iter().map(|(own, lanes)| (own.reads[0], *lanes));
    for (own, lanes) in &parts {
        for lane in members(*lanes) {
            if let Some((sources, strays)) = &shuffled {
                let source = values().find(|it| it.1 >> sources[lane] & 1 != 0);
                let (value, lanes) = (source.map_or(own.reads[0], |it| it.0), 1 << lane);
                let (dst, in_range, strays) = (own.writes[0], own.writes[1], strays & lanes);
                port.moved(by, Move::Shuffle { dst, in_range, value, lanes, sources, strays });
            } else {
                let parts = &Vec::from_iter(values().map(|it| (it.0, it.1 & combined[lane])));
                own.writes
                    .iter()
                    .for_each(|&dst| port.moved(by, Move::CombineApart { dst, lane, parts }));
            }
            for (&from, &to) in gathered.writes.iter().zip(&own.writes) {
                warp.registers.set(to, lane, registers.get(from, lane));
            }
        }
    }
}

#[inline(always)]
fn exchange(op: &WarpOp, warp: &mut Issue, mut moved: impl FnMut(Move)) {
    let lanes = warp.mask.lanes;
    let present = warp.registers.words(op.members()).map(|group| group & lanes);
    match *op {
        WarpOp::Shuffle { mode, dst, in_range, value, lane, bounds, .. } => {
            let (registers, mut shuffled) = (&*warp.registers, Shuffled::default());
            let operands = [registers.words(value), registers.words(lane), registers.words(bounds)];
            shuffle(mode, operands, &mut shuffled);
            let Shuffled { values, sources, are_in_range } = &shuffled;
            let is_stray = |&own: &usize| present[own] >> sources[own] & 1 == 0;
            let strays = match present.iter().fold(u32::MAX, |all, group| all & group) {
                u32::MAX => 0,
                _ => members(lanes).filter(is_stray).fold(0, |all, own| all | (1 << own)),
            };
            moved(Move::Shuffle { dst, in_range, value, lanes, sources, strays });
            warp.set_result(dst, *values);
            warp.set_result(in_range, *are_in_range);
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
            moved(Move::Combine { dst, value, lanes, groups: &present });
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
            moved(Move::Combine { dst, value, lanes, groups: &present });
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
}

#[derive(Default)]
struct Shuffled {
    values: Lanes,
    /// A lane whose source is out of range is its own.
    sources: Lanes,
    are_in_range: Lanes,
}

#[multiversion(targets("x86_64+avx2"))]
fn shuffle(mode: ShuffleMode, [values, operands, bounds]: [&Lanes; 3], result: &mut Shuffled) {
    macro_rules! each_mode {
        ($($mode:ident),*) => {
            match mode {
                $(ShuffleMode::$mode => for own in 0..LANES {
                    let source = ShuffleMode::$mode.source(own as u32, operands[own], bounds[own]);
                    result.sources[own] = source.unwrap_or(own as u32);
                    result.are_in_range[own] = source.is_some().into();
                })*
            }
        };
    }
    each_mode!(Up, Down, Butterfly, Index);
    for own in 0..LANES {
        result.values[own] = values[result.sources[own] as usize % LANES];
    }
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
        .with_help("name every lane that executes it in the mask, or have the other lanes skip it")
}
