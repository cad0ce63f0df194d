//! Whether a poll has only one value that lets it through, and its failed tries have no effect.
//!
//! Each try is held against every earlier value of its word that another schedule could show it. A
//! write that comes after the last try must be ordered after it, which `proof_words` sees to.

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::Reg;
use tilesim_isa::gpu::alu::{AluOp, IntOp};
use tilesim_isa::gpu::memory::MemoryOp;

use super::Races;
use super::memory::Space;
use super::proof::Doubt;
use super::proof_words::Role;
use super::spin::Loop;
use super::timelines::Own;
use super::warp::Earlier;
use super::words::Word;
use crate::gpu::events::Update;
use crate::gpu::machine::{Issue, Pointer};
use crate::gpu::memory::Memory;

/// A poll of a word that has had more writes, or among more words, is not proved.
const MAX_WRITES: usize = 64;
const MAX_WORDS: usize = 1 << 16;

struct Write {
    cluster: u32,
    warp: u32,
    lane: usize,
    time: u32,
    /// What the word held before.
    old: u64,
    /// If it may have come in another order with its like: what it adds, if that is what it does.
    commuting: Option<Option<u64>>,
}

#[derive(Default)]
struct Log {
    writes: Vec<Write>,
    is_cut: bool,
    /// Whether a failed try has read a write that it was not ordered after.
    has_been_glimpsed: bool,
}

/// The strong writes to each word, in a program that has a poll.
#[derive(Default)]
pub struct Logs(FxHashMap<Word, Log>);

impl Logs {
    pub fn bytes(&self) -> usize {
        self.0.len() * (size_of::<Log>() + 4 * size_of::<Write>())
    }
}

/// The word that a pointer names, and its value.
fn peek(memory: &Memory, at: Pointer, size: usize) -> Option<(Word, u64)> {
    let mut bytes = [0; 8];
    let word = match at {
        Pointer::Shared(at) => {
            let all = memory.cluster().shared_bytes(at.block);
            bytes.get_mut(..size)?.copy_from_slice(all.get(at.offset as usize..)?.get(..size)?);
            (Space::Shared(at.block), at.offset.into())
        }
        Pointer::Global { buffer, offset: offset @ 0.. }
            if memory.bytes_after(at) >= size as u64 =>
        {
            memory.peek(buffer, offset as usize, bytes.get_mut(..size)?);
            (Space::Global(buffer), offset as u64)
        }
        _ => return None,
    };
    Some((word, u64::from_le_bytes(bytes)))
}

impl Races<'_> {
    /// Comes before a strong access, in a program that has a poll.
    pub(super) fn question_poll(&mut self, warp: &Issue, op: &MemoryOp, memory: &Memory) {
        let (MemoryOp::Load { address, transfer, .. }
        | MemoryOp::Store { address, transfer, .. }
        | MemoryOp::Atomic { address, transfer, .. }) = op
        else {
            return;
        };
        let (poll, size) = (self.rules.polls.get(&warp.pc), usize::from(transfer.element));
        for lane in warp.lanes() {
            let Ok(start) = memory.pointer(warp, address, lane) else { continue };
            for skipped in (0..transfer.bytes).step_by(size) {
                let at = match start {
                    Pointer::Global { buffer, offset } => {
                        Pointer::Global { buffer, offset: offset + i64::from(skipped) }
                    }
                    Pointer::Shared(mut at) => {
                        at.offset = at.offset.wrapping_add(skipped.into());
                        at.into()
                    }
                    other => other,
                };
                match (peek(memory, at, size), op, poll) {
                    (Some((word, old)), MemoryOp::Store { .. }, _) => {
                        self.log(warp.actor, lane, word, old, None)
                    }
                    (Some((word, value)), _, Some(poll)) => {
                        self.try_poll(poll, warp, op, lane, (word, value))
                    }
                    _ => {}
                }
            }
        }
    }

    /// Comes before an atomic's write.
    pub(super) fn log_update(&mut self, warp: u32, update: &Update, old: u64, memory: &Memory) {
        let (Some(strong), Some((word, _))) =
            (self.current.manner.strong(), peek(memory, update.at, update.size))
        else {
            return;
        };
        let [b, c] = update.values;
        let is_idle = self.current.is_poll && update.op.eval(old, b, c) == old;
        if !is_idle && strong.role != Role::Bulk {
            let step = matches!(update.op, AluOp::Int(IntOp::Add, _)).then_some(b);
            self.log(warp, update.lane, word, old, strong.role.commutes().then_some(step));
        }
    }

    fn log(
        &mut self,
        warp: u32,
        lane: usize,
        word: Word,
        old: u64,
        commuting: Option<Option<u64>>,
    ) {
        let (cluster, time, site) = (self.cluster, self.now(warp).time, self.current_site());
        let is_store = self.current.manner.strong().is_some_and(|it| !it.operation.updates());
        let Logs(logs) = self.logs_of(word.0);
        if logs.len() == MAX_WORDS && !logs.contains_key(&word) {
            return;
        }
        let log = logs.entry(word).or_default();
        log.is_cut |= log.writes.len() == MAX_WRITES;
        log.writes.extend((!log.is_cut).then_some(Write {
            cluster,
            warp,
            lane,
            time,
            old,
            commuting,
        }));
        // The try that passes need not acquire all that a failed one has.
        if is_store && log.has_been_glimpsed {
            self.causality.lucky.get_or_insert(site);
        }
    }

    fn logs_of(&mut self, space: Space) -> &mut Logs {
        match (&mut self.launch, space) {
            (Some(launch), Space::Global(_)) => &mut launch.logs,
            _ => &mut self.logs,
        }
    }

    fn try_poll(
        &mut self,
        poll: &Loop,
        warp: &Issue,
        op: &MemoryOp,
        lane: usize,
        (word, value): (Word, u64),
    ) {
        let (program, register) = (self.rules.program, |reg: Reg| warp.registers.get(reg, lane));
        let repeats = |value: u64| match op {
            MemoryOp::Load { dst, .. } => {
                let words = dst.iter().copied().zip([value & u64::from(u32::MAX), value >> 32]);
                poll.repeats(program, words, |reg| Some(register(reg)))
            }
            &MemoryOp::Atomic { dst, update, operands: [b, c], .. } => {
                update.eval(value, register(b), register(c)) == value
                    && poll.repeats(program, [(dst, value)], |reg| Some(register(reg)))
            }
            _ => false,
        };
        let has_failed = repeats(value);
        self.current.is_poll = true;
        self.current.failed |= u32::from(has_failed) << lane;
        // The lanes of one atomic see each other's updates, which were not there to be looked at.
        let address = op.address().base;
        if op.writes() && !has_failed && warp.alike(address, lane) != 1 << lane {
            self.doubts.add(Doubt::SeveralValues, warp.site, warp.site);
        }
        if self.doubts.has(Doubt::SeveralValues, warp.site) {
            return;
        }
        let Logs(logs) = self.logs_of(word.0);
        let is_full = logs.len() == MAX_WORDS;
        let Some(mut log) = logs.remove(&word) else {
            if is_full {
                self.doubts.add(Doubt::Forgotten, warp.site, warp.site);
            }
            return;
        };
        let (threads, lanes) = (
            &self.warps[warp.actor as usize].threads,
            if self.rules.has_lanes { 1 << lane } else { u32::MAX },
        );
        let is_unordered = |write: &Write| {
            let (epoch, is_shared) =
                (Own::Generic.at(write.warp, write.time), matches!(word.0, Space::Shared(_)));
            let earlier = Earlier { cluster: write.cluster, epoch, is_shared };
            let is_own =
                !self.rules.has_lanes && (write.cluster, write.warp) == (self.cluster, warp.actor);
            !is_own
                && threads.lanes_before(lanes, earlier, 1 << write.lane, &mut self.causality)
                    >> write.lane
                    & 1
                    == 0
        };
        let unordered =
            &log.writes[log.writes.iter().position(is_unordered).unwrap_or(log.writes.len())..];
        let doubt = if log.is_cut {
            Some(Doubt::Forgotten)
        } else if unordered.is_empty() {
            None
        } else if !unordered.iter().all(|write| repeats(write.old)) || !has_one_course(&log.writes)
        {
            Some(Doubt::SeveralValues)
        } else {
            let is_foreign = unordered.iter().any(|write| write.cluster != self.cluster);
            (is_foreign && !self.rules.is_all_resident).then_some(Doubt::Residency)
        };
        log.has_been_glimpsed |= has_failed && !unordered.is_empty();
        doubt.into_iter().for_each(|doubt| self.doubts.add(doubt, warp.site, warp.site));
        self.logs_of(word.0).0.insert(word, log);
    }
}

/// Whether a word takes the same values in turn, in whichever order its commuting updates come.
fn has_one_course(writes: &[Write]) -> bool {
    let updates = writes.iter().filter(|write| write.commuting.is_some());
    let thread = |write: &Write| (write.cluster, write.warp, write.lane);
    updates.clone().next().is_none_or(|first| {
        updates.clone().all(|other| thread(other) == thread(first))
            || updates
                .clone()
                .all(|other| other.commuting == first.commuting && first.commuting != Some(None))
    })
}
