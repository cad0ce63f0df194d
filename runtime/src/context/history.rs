//! Which work has touched which bytes, until the host has waited for it. It finds races between streams.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeMap;
use tilesim_emulator::check::{Clock, Epoch};
use tilesim_emulator::gpu::Use;
use tilesim_emulator::{Actor, Fault, Kind, Party, Severity};

use super::State;
use super::call::{Answer, Code};
use super::work::{Step, Work};

const USES: [Use; 4] = [Use::Read, Use::Write, Use::AtomicRead, Use::AtomicWrite];

/// For each [`Use`], device addresses. A byte with an atomic use has no plain one.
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

fn conflict(one: Use, other: Use) -> bool {
    let is_atomic = |how| matches!(how, Use::AtomicRead | Use::AtomicWrite);
    (writes(one) || writes(other)) && !(is_atomic(one) && is_atomic(other))
}

/// What a report needs of a step.
struct Record {
    epoch: Epoch,
    party: Party,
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

fn verb(work: &Work, how: Use) -> &'static str {
    match (work, how) {
        (Work::Allocate { .. }, _) => "allocates",
        (Work::Free(_), _) => "frees",
        (_, Use::Read | Use::AtomicRead) => "reads",
        (_, Use::Write) => "writes",
        (_, Use::AtomicWrite) => "atomically updates",
    }
}

impl State {
    /// Holds what a step has touched against the work that may overlap it.
    pub(super) fn touch(&mut self, step: &Step, footprint: &Footprint) -> Answer {
        let actor = Actor::Host { work: step.describe() };
        let party = |how| Party {
            site: step.call.site.clone(),
            actor: actor.clone(),
            action: verb(&step.work, how).into(),
        };
        let pairs = USES.into_iter().flat_map(|own| USES.map(|other| (own, other)));
        let mut findings = Vec::new();
        for (own, other) in pairs.filter(|&(own, other)| conflict(own, other)) {
            let Some((record, address)) = self.history.find(step, footprint.of(own), other) else {
                continue;
            };
            let mut other_side = record.party.clone();
            if other_side.action == verb(&Work::Nothing, Use::Write) {
                other_side.action = verb(&Work::Nothing, other).into();
            }
            let (name, offset) = self.memory.name_at(address);
            let help = match step.overlaps == Some(record.epoch) {
                true => {
                    "a kernel with programmatic stream serialization must call `cudaGridDependencySynchronize` first"
                }
                false => {
                    "put them on one stream, or order them with `cudaEventRecord` and `cudaStreamWaitEvent`"
                }
            };
            let message = format!("two pieces of work touch {name}, and nothing orders them");
            let fault = Fault::new(Kind::Race, message).with_other(other_side).with_help(help);
            let mut finding = step.call.finding(fault.in_buffer(name, Some(vec![offset])));
            finding.at = party(own);
            if let Some((_, flag)) =
                self.history.find(step, footprint.of(Use::AtomicRead), Use::AtomicWrite)
            {
                let (name, offset) = self.memory.name_at(flag);
                finding.severity = Severity::Warning;
                finding.notes.push(format!(
                    "the atomics on byte {offset} of {name} may order them, which tilesim does not follow between launches"
                ));
            }
            findings.push(finding);
        }
        self.history.add(Record { epoch: step.epoch, party: party(Use::Write) }, footprint);
        match findings.into_iter().any(|finding| self.report(finding)) {
            true => self.stop(Code::LaunchFailure),
            false => Ok(()),
        }
    }
}
