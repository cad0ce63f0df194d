//! Spares a timing loop its launches. One seed gives one run, so a launch that finds the same bytes
//! wherever an earlier one read would do just what that one did.
//!
//! The first launch tells where it reads, the second what it found there and left, and the third is spared.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use by_address::ByAddress;
use tilesim_emulator::Verdict;
use tilesim_emulator::gpu::Use;
use tilesim_frontend::Launch;
use twox_hash::XxHash3_128;

use super::State;
use super::call::Launched;
use super::function::Function;
use super::history::Footprint;
use super::launch::KernelLaunch;
use super::work::Step;
use crate::outcome::Outcome;

/// Beyond so much, all is forgotten.
const MOST_BYTES: usize = 512 << 20;
/// What an entry takes besides its lists.
const ENTRY_BYTES: usize = 64 << 10;

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key {
    function: ByAddress<Arc<Function>>,
    sizes: [[u32; 3]; 3],
    shared_bytes: usize,
    switches: [bool; 2],
    parameters: Vec<u8>,
    /// A verdict may name the launch's line.
    site: (String, u32),
}

impl Key {
    pub fn of(kernel: &KernelLaunch, step: &Step) -> Key {
        Key {
            function: ByAddress(Arc::clone(&kernel.function)),
            sizes: [kernel.grid, kernel.block, kernel.cluster_or_default().unwrap_or_default()],
            shared_bytes: kernel.shared_bytes,
            switches: [kernel.is_cooperative, step.starts_early],
            parameters: kernel.parameters.clone(),
            site: (step.call.site.file.clone(), step.call.site.line),
        }
    }
}

struct Entry {
    footprint: Arc<Footprint>,
    result: Option<Replay>,
    bytes: usize,
}

struct Replay {
    inputs: u128,
    written: Vec<u8>,
    launch: Arc<Launch>,
    ptx: Arc<str>,
    printed: String,
    verdict: Option<Verdict>,
}

#[derive(Default)]
pub(super) struct Repeats {
    entries: HashMap<Key, Entry>,
    bytes: usize,
}

fn runs(footprint: &Footprint, uses: [Use; 2]) -> impl Iterator<Item = &Range<u64>> {
    uses.into_iter().flat_map(|how| footprint.of(how))
}

const READS: [Use; 2] = [Use::Read, Use::AtomicRead];
const WRITES: [Use; 2] = [Use::Write, Use::AtomicWrite];

impl State {
    /// Of the bytes that the launch read the last time, as they are now.
    pub(super) fn digest_inputs(&self, key: &Key) -> Option<u128> {
        let mut hasher = XxHash3_128::new();
        for run in runs(&self.repeats.entries.get(key)?.footprint, READS) {
            self.memory.part(run)?.read(|bytes| hasher.write(bytes));
        }
        Some(hasher.finish_128())
    }

    /// Makes the launch's writes, if they are known.
    pub(super) fn repeat(&self, key: &Key) -> Option<(Launched, Outcome, Arc<Footprint>)> {
        let Entry { footprint, result, .. } = self.repeats.entries.get(key)?;
        let result = result.as_ref().filter(|it| Some(it.inputs) == self.digest_inputs(key))?;
        let parts: Option<Vec<_>> =
            runs(footprint, WRITES).map(|run| self.memory.part(run)).collect();
        let mut rest = &result.written[..];
        for part in parts? {
            part.put(rest.split_off(..part.range().len())?);
        }
        runs(footprint, WRITES).for_each(|run| self.define(run.clone()));
        let launched =
            Launched { launch: result.launch.clone(), ptx: result.ptx.clone(), is_repeat: true };
        let (printed, verdict) = (result.printed.clone(), result.verdict.clone());
        Some((launched, Outcome { printed, verdict, ..Outcome::default() }, Arc::clone(footprint)))
    }

    /// Comes after a launch has ended. `inputs` is what [`Self::digest_inputs`] gave before it.
    pub(super) fn remember(
        &mut self,
        key: Key,
        inputs: Option<u128>,
        launched: &Launched,
        outcome: &Outcome,
        footprint: &Arc<Footprint>,
    ) {
        let earlier = self.repeats.entries.remove(&key);
        self.repeats.bytes -= earlier.as_ref().map_or(0, |it| it.bytes);
        let size: u64 = runs(footprint, WRITES).map(|run| run.end - run.start).sum();
        let is_worth_it =
            size <= MOST_BYTES as u64 && earlier.is_some_and(|it| it.footprint == *footprint);
        let result = inputs.filter(|_| is_worth_it).and_then(|inputs| {
            let mut written = Vec::with_capacity(size as usize);
            for run in runs(footprint, WRITES) {
                self.memory.part(run)?.read(|bytes| written.extend_from_slice(bytes));
            }
            let (launch, ptx) = (Arc::clone(&launched.launch), Arc::clone(&launched.ptx));
            let (printed, verdict) = (outcome.printed.clone(), outcome.verdict.clone());
            Some(Replay { inputs, written, launch, ptx, printed, verdict })
        });
        let lists = result.as_ref().map_or(0, |it| it.written.len() + it.printed.len());
        let bytes = ENTRY_BYTES + lists + size_of::<Range<u64>>() * footprint.runs().count();
        if self.repeats.bytes + bytes > MOST_BYTES {
            self.repeats = Repeats::default();
        }
        self.repeats.bytes += bytes;
        self.repeats.entries.insert(key, Entry { footprint: Arc::clone(footprint), result, bytes });
    }
}
