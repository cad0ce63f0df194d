//! Which work has touched which bytes, until the host has waited for it. It finds races between streams.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeMap;
use tilesim_emulator::check::{Clock, Epoch};
use tilesim_emulator::gpu::Use;
use tilesim_emulator::{Actor, Fault, Kind, Party, Severity};
use tilesim_isa::Site;

use super::State;
use super::call::{Answer, Code};
use super::work::{Step, Work};

const USES: [Use; 4] = [Use::Read, Use::Write, Use::AtomicRead, Use::AtomicWrite];

/// For each [`Use`], device addresses. A byte with an atomic read has no plain one.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Footprint([Vec<Range<u64>>; 4]);

impl Footprint {
    pub fn of(&self, how: Use) -> &[Range<u64>] {
        &self.0[how as usize]
    }

    pub fn add(&mut self, how: Use, bytes: impl IntoIterator<Item = Range<u64>>) {
        self.0[how as usize].extend(bytes.into_iter().filter(|it| !it.is_empty()));
    }

    pub fn runs(&self) -> impl Iterator<Item = &Range<u64>> {
        self.0.iter().flatten()
    }
}

fn writes(how: Use) -> bool {
    matches!(how, Use::Write | Use::AtomicWrite)
}

fn is_atomic(how: Use) -> bool {
    matches!(how, Use::AtomicRead | Use::AtomicWrite)
}

/// What a report needs of a step.
struct Record {
    epoch: Epoch,
    site: Site,
    work: String,
    /// The noun and the verb for what it does, unless those of a read or a write will do.
    words: Option<[&'static str; 2]>,
}

impl Record {
    fn of(step: &Step) -> Record {
        let words = match step.work {
            Work::Allocate { .. } => Some(["the allocation", "allocates"]),
            Work::Free(_) => Some(["the freeing", "frees"]),
            _ => None,
        };
        Record { epoch: step.epoch, site: step.call.site.clone(), work: step.describe(), words }
    }

    fn side(&self, how: Use) -> (&'static str, Party) {
        let [noun, verb] = self.words.unwrap_or(match how {
            Use::Read | Use::AtomicRead => ["a read", "reads"],
            Use::Write => ["a write", "writes"],
            Use::AtomicWrite => ["an atomic update", "updates"],
        });
        let actor = Actor::Host { work: self.work.clone() };
        (noun, Party { site: self.site.clone(), actor, action: verb.into() })
    }
}

impl PartialEq for Record {
    fn eq(&self, other: &Record) -> bool {
        self.epoch == other.epoch
    }
}

impl Eq for Record {}

/// A timeline's latest use of each byte stands for its earlier ones.
struct Timeline {
    latest: Epoch,
    uses: [RangeMap<u64, Arc<Record>>; 4],
}

#[derive(Default)]
pub(super) struct History(BTreeMap<u32, Timeline>);

impl History {
    pub fn forget(&mut self, ended: &Clock) {
        self.0.retain(|_, timeline| !timeline.latest.happens_before(ended));
    }

    fn add(&mut self, record: Record, footprint: &Footprint) {
        let (latest, record) = (record.epoch, Arc::new(record));
        let new = || Timeline { latest, uses: Default::default() };
        let timeline = self.0.entry(latest.timeline).or_insert_with(new);
        timeline.latest = latest;
        for (uses, runs) in timeline.uses.iter_mut().zip(&footprint.0) {
            runs.iter().for_each(|run| uses.insert(run.clone(), Arc::clone(&record)));
        }
    }

    /// The first work that may overlap `step` and has a use of these bytes, and their first address.
    fn find(&self, step: &Step, runs: &[Range<u64>], how: Use) -> Option<(&Record, u64)> {
        let may_overlap = |it: Epoch| !it.happens_before(&step.clock) || step.overlaps == Some(it);
        let timelines = self.0.values().filter(|timeline| may_overlap(timeline.latest));
        timelines.map(|timeline| &timeline.uses[how as usize]).find_map(|uses| {
            runs.iter().find_map(|run| {
                let (bytes, record) = uses.overlapping(run).find(|it| may_overlap(it.1.epoch))?;
                Some((&**record, bytes.start.max(run.start)))
            })
        })
    }
}

impl State {
    /// Holds what a step has touched against the work that may overlap it. Also says whether the
    /// order of the two could matter, as it may for atomics that are no race.
    pub(super) fn touch(&mut self, step: &Step, footprint: &Footprint) -> (Answer, bool) {
        let (record, mut findings) = (Record::of(step), Vec::new());
        let find = |own, other| self.history.find(step, footprint.of(own), other);
        let acquires = matches!(&step.work, Work::Launch(it) if it.function.signature.may_acquire);
        let flag = find(Use::AtomicRead, Use::AtomicWrite).filter(|_| acquires);
        let flag = flag.map(|it| self.memory.name_at(it.1));
        let pairs = USES.into_iter().flat_map(|own| USES.map(|other| (own, other)));
        let mut is_contested = false;
        for (own, other) in pairs.filter(|&(own, other)| writes(own) || writes(other)) {
            let Some((earlier, address)) = find(own, other) else { continue };
            is_contested = true;
            if is_atomic(own) && is_atomic(other) {
                continue;
            }
            let (name, offset) = self.memory.name_at(address);
            let ((own, at), (other, other_side)) = (record.side(own), earlier.side(other));
            let help = match step.overlaps == Some(earlier.epoch) {
                true => {
                    "a kernel with programmatic stream serialization must call `cudaGridDependencySynchronize` first"
                }
                false => {
                    "put them on one stream, order them with `cudaEventRecord` and `cudaStreamWaitEvent`, or add an edge between them in the graph"
                }
            };
            let message = format!("{own} of {name} races with {other} by work that may overlap it");
            let fault = Fault::new(Kind::Race, message).with_other(other_side).with_help(help);
            let mut finding = step.call.finding(fault.in_buffer(name, Some(vec![offset])));
            finding.at = at;
            if let Some((name, offset)) = &flag {
                finding.severity = Severity::Warning;
                finding.notes.push(format!(
                    "the atomics on byte {offset} of {name} may order them, which tilesim does not follow between launches"
                ));
            }
            findings.push(finding);
        }
        self.history.add(record, footprint);
        let is_error = findings.into_iter().any(|finding| self.report(finding));
        (if is_error { self.stop(Code::LaunchFailure) } else { Ok(()) }, is_contested)
    }
}
