//! Exactly which bytes a launch has read and written, for those who order launches.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tilesim_isa::number::runs_of;

use super::page::{CHUNK_BYTES, split};

/// An atomic read is noted twice: as what it is, and as a plain one.
#[derive(Clone, Copy)]
pub enum Use {
    Read,
    Write,
    AtomicRead,
    AtomicWrite,
}

type Bits = OnceLock<Box<[AtomicU64]>>;

/// For each chunk of a buffer and each [`Use`], a bit for each byte.
pub(super) struct Accessed(Vec<[Bits; 4]>);

impl Accessed {
    pub fn new(bytes: usize) -> Accessed {
        Accessed((0..bytes.div_ceil(CHUNK_BYTES)).map(|_| Default::default()).collect())
    }

    pub fn note(&self, how: Use, bytes: Range<usize>) {
        for (start, in_chunk, _) in split::<CHUNK_BYTES>(bytes) {
            let words = self.0[start / CHUNK_BYTES][how as usize]
                .get_or_init(|| (0..CHUNK_BYTES / 64).map(|_| AtomicU64::new(0)).collect());
            for (start, bits, _) in split::<64>(in_chunk) {
                let mask = u64::MAX.unbounded_shr(64 - bits.len() as u32) << bits.start;
                // A store would take the cache line from the other threads.
                if words[start / 64].load(Relaxed) & mask != mask {
                    words[start / 64].fetch_or(mask, Relaxed);
                }
            }
        }
    }

    /// The longest runs of bytes that are used `how`, and in none of the ways of `unless`.
    pub fn runs(&self, how: Use, unless: &[Use]) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for (start, chunk) in (0..).step_by(CHUNK_BYTES).zip(&self.0) {
            let words = chunk[how as usize].get().map_or(&[][..], |words| words);
            for (at, word) in words.iter().enumerate().filter(|it| it.1.load(Relaxed) != 0) {
                let others = unless.iter().filter_map(|&other| chunk[other as usize].get());
                let bits = others.fold(word.load(Relaxed), |own, it| own & !it[at].load(Relaxed));
                for run in runs_of(bits.into()) {
                    let [first, end] = [run.start, run.end].map(|bit| start + 64 * at + bit);
                    match runs.last_mut() {
                        Some(last) if last.end == first => last.end = end,
                        _ => runs.push(first..end),
                    }
                }
            }
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_join_across_words_and_chunks_and_leave_out_other_uses() {
        let accessed = Accessed::new(3 * CHUNK_BYTES);
        for bytes in [3..5, 60..CHUNK_BYTES, CHUNK_BYTES..CHUNK_BYTES + 1, 9..9] {
            accessed.note(Use::Read, bytes);
        }
        accessed.note(Use::AtomicRead, 128..132);
        assert_eq!(accessed.runs(Use::Read, &[]), [3..5, 60..CHUNK_BYTES + 1]);
        let plain = accessed.runs(Use::Read, &[Use::AtomicRead]);
        assert_eq!(plain, [3..5, 60..128, 132..CHUNK_BYTES + 1]);
        assert_eq!(accessed.runs(Use::Write, &[]), []);
    }
}
