//! Atomics to global memory whose results nobody uses. A cluster logs them, and the launch applies
//! the logs one after the other, to a copy of the words that nothing else may touch meanwhile.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::alu::{AluOp, FloatOp, IntOp};
use tilesim_isa::gpu::{LANES, Program};
use tilesim_isa::number::{Float, runs_of};

use super::{Global, Memory, Overlay, Poll, Use};
use crate::gpu::machine::{Access, Lanes, members};
use crate::has_room;

const PAGE_BYTES: usize = 512;
/// The process is asked for room again after so many pages.
const PAGES_AT_ONCE: usize = 1 << 16;
const FLOAT_SUM: AluOp = AluOp::Float(FloatOp::Add, Float::F32);

/// What an atomic leaves in global memory. Only there does f32 addition flush subnormals (9.7.13.5).
#[inline(always)]
pub fn updated(op: AluOp, old: u64, [b, c]: [u64; 2]) -> u64 {
    let flush = |bits: u64| if bits & 0x7f80_0000 == 0 { bits & 0x8000_0000 } else { bits };
    if op == FLOAT_SUM {
        flush(FLOAT_SUM.eval(flush(old), flush(b), c))
    } else {
        op.eval(old, b, c)
    }
}

/// One warp's atomic, which is aligned and within its buffer.
#[derive(Clone, Copy)]
pub struct Deferred {
    pub by: Access,
    pub pc: usize,
    pub lanes: u32,
    pub op: AluOp,
    pub size: usize,
    pub buffer: usize,
}

/// A cluster's, in the order of their execution.
#[derive(Default)]
pub struct AtomicLog {
    /// Each with the number of its round.
    atomics: Vec<(Deferred, u32)>,
    /// The offset and the operand of each lane.
    updates: Vec<(usize, u64)>,
    pub round: u32,
    /// Whether an atomic has gone to global memory in a form that a log cannot hold.
    pub is_incomplete: bool,
}

impl AtomicLog {
    pub fn bytes(&self) -> usize {
        size_of_val(&self.atomics[..]) + size_of_val(&self.updates[..])
    }

    /// Each atomic, its round and the updates of its lanes.
    pub fn iter(&self) -> impl Iterator<Item = (&Deferred, u32, &[(usize, u64)])> {
        self.atomics.iter().scan(&self.updates[..], |rest, (atomic, round)| {
            Some((atomic, *round, rest.split_off(..atomic.lanes.count_ones() as usize)?))
        })
    }
}

impl Memory<'_> {
    /// `addresses` and `values` are by lane, and the first lane's address is at `offset` of the
    /// buffer. Returns false, and logs nothing, if some lane would fault or is elsewhere.
    pub fn defer(
        &mut self,
        atomic: Deferred,
        offset: i64,
        alignment: usize,
        [addresses, values]: [&Lanes<u64>; 2],
    ) -> bool {
        let Deferred { by, lanes, size, buffer, .. } = atomic;
        let (Some(log), Some(last)) =
            (&mut self.own.deferred, self.global.bytes(buffer).len().checked_sub(size))
        else {
            return false;
        };
        let start = addresses[lanes.trailing_zeros() as usize].wrapping_sub(offset as u64);
        let offset = |lane: usize| addresses[lane].wrapping_sub(start) as usize;
        let (update, count) = (|lane| (offset(lane), values[lane]), log.updates.len());
        if count == 0 {
            log.updates.reserve(4 * lanes.count_ones() as usize);
        }
        match lanes {
            u32::MAX => log.updates.extend((0..LANES).map(update)),
            _ => log.updates.extend(members(lanes).map(update)),
        }
        // An offset beyond the last sets the sign, either itself or in the difference.
        let wrong = |it: usize| {
            ((it | last.wrapping_sub(it)) >> (usize::BITS - 1)) | (it & (alignment - 1))
        };
        if log.updates[count..].iter().fold(0, |all, it| all | wrong(it.0)) != 0
            || self.global.is_input(buffer)
            || self.program.address_map.heap == Some(buffer)
        {
            log.updates.truncate(count);
            return false;
        }
        log.atomics.push((atomic, log.round));
        let latest = offset(lanes.ilog2() as usize);
        self.own.note_poll(Poll { by, buffer, bytes: latest..latest + size });
        self.own.deferrals += 1;
        true
    }

    /// Comes with an atomic that goes to global memory at once.
    pub fn bypass_log(&mut self) {
        self.own.deferred.iter_mut().for_each(|log| log.is_incomplete = true);
    }
}

struct Page {
    bytes: [u8; PAGE_BYTES],
    /// A bit for each byte.
    is_written: [u64; PAGE_BYTES / 64],
}

/// What the logs so far have made of global memory.
#[derive(Default)]
pub struct Totals {
    /// By buffer and start.
    pages: FxHashMap<(usize, usize), Box<Page>>,
    /// The buffers that have any, each with its first operation.
    pub buffers: Vec<(usize, AluOp)>,
    /// Whether another order of the atomics could have left other bits.
    pub depend_on_order: bool,
    /// Whether one thread might have had another.
    pub may_be_out_of_order: bool,
}

impl Totals {
    /// Returns whether any word has changed, or `None` if one is near unwritten bytes or has no room.
    pub fn apply(
        &mut self,
        &Deferred { op, size, buffer, .. }: &Deferred,
        mut updates: &[(usize, u64)],
        program: &Program,
        global: &Global,
    ) -> Option<bool> {
        const SUM: AluOp = AluOp::Int(IntOp::Add, 32);
        let first = self.buffers.iter().find(|it| it.0 == buffer).map(|it| it.1);
        self.buffers.extend(first.is_none().then_some((buffer, op)));
        self.depend_on_order |= matches!(op, AluOp::Float(..)) || first.is_some_and(|it| it != op);
        let mut has_changed = false;
        while let Some(&(offset, _)) = updates.first() {
            let start = offset - offset % PAGE_BYTES;
            let (page, rest) = (self.page(buffer, start, program, global)?, &mut updates);
            has_changed |= match (op, size) {
                (FLOAT_SUM, 4) => page.update::<4>(start, rest, |a, b| updated(FLOAT_SUM, a, b)),
                (SUM, 4) => page.update::<4>(start, rest, |a, b| updated(SUM, a, b)),
                (_, 2) => page.update::<2>(start, rest, |a, b| updated(op, a, b)),
                (_, 4) => page.update::<4>(start, rest, |a, b| updated(op, a, b)),
                (_, 8) => page.update::<8>(start, rest, |a, b| updated(op, a, b)),
                _ => return None,
            };
        }
        Some(has_changed)
    }

    fn page(
        &mut self,
        buffer: usize,
        start: usize,
        program: &Program,
        global: &Global,
    ) -> Option<&mut Page> {
        use std::collections::hash_map::Entry;
        let count = self.pages.len() + 1;
        let vacancy = match self.pages.entry((buffer, start)) {
            Entry::Occupied(known) => return Some(known.into_mut()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let bytes = start..global.bytes(buffer).len().min(start + PAGE_BYTES);
        if Overlay::default().unwritten(program, global, buffer, bytes.clone()).is_some()
            || count.is_multiple_of(PAGES_AT_ONCE)
                && !has_room((8 * count * size_of::<Page>()) as u64)
        {
            return None;
        }
        let mut page = Box::new(Page { bytes: [0; _], is_written: [0; _] });
        page.bytes[..bytes.len()].copy_from_slice(&global.bytes(buffer)[bytes]);
        Some(vacancy.insert(page))
    }

    pub fn publish(self, global: &mut Global) {
        let mut writes = Overlay::default();
        for (count, ((buffer, start), page)) in self.pages.into_iter().enumerate() {
            for run in page.written_runs() {
                for how in [Use::Read, Use::AtomicRead, Use::AtomicWrite] {
                    global.note_use(how, buffer, start + run.start..start + run.end);
                }
                writes.write(global, buffer, start + run.start, &page.bytes[run], |_, _| ());
            }
            if count % 256 == 255 {
                global.publish(&mut [std::mem::take(&mut writes)]);
            }
        }
        global.publish(&mut [writes]);
    }
}

impl Page {
    /// Takes `updates` for as long as they are in this page. Returns whether any word has changed.
    #[inline(always)]
    fn update<const N: usize>(
        &mut self,
        start: usize,
        updates: &mut &[(usize, u64)],
        op: impl Fn(u64, [u64; 2]) -> u64,
    ) -> bool {
        let (words, mut has_changed) = (self.bytes.as_chunks_mut::<N>().0, false);
        let mut left = *updates;
        while let [(offset, value), rest @ ..] = left
            && let at = offset.wrapping_sub(start)
            && let Some(word) = words.get_mut(at / N)
        {
            let mut old = [0; 8];
            old[..N].copy_from_slice(word);
            let new = op(u64::from_le_bytes(old), [*value; 2]).to_le_bytes();
            has_changed |= *word != new[..N];
            word.copy_from_slice(&new[..N]);
            self.is_written[at / 64] |= ((1 << N) - 1) << (at % 64);
            left = rest;
        }
        *updates = left;
        has_changed
    }

    fn written_runs(&self) -> impl Iterator<Item = Range<usize>> {
        (0..).step_by(64).zip(self.is_written).flat_map(|(first, word)| {
            runs_of(word.into()).map(move |run| first + run.start..first + run.end)
        })
    }
}
