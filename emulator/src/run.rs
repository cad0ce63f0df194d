//! What goes into a run of either executor, and what comes out.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tilesim_isa::gpu::Stretch;
use tilesim_isa::{Producer, Site};

use crate::probe::Probe;
use crate::verdict::Evidence;
use crate::{Actor, Fault, Finding, Kind, Party, Severity, Stop, Verdict};

/// What unwritten memory holds: a NaN in every float format that has one, and -1 as an integer.
pub(crate) const POISON: u8 = 0xff;

/// The seeds whose schedules are picked to differ as much as they can, the most telling ones first.
pub const EXPLORING_SEEDS: std::ops::Range<u64> = 9_000_000_000..10_000_000_000;

/// A launch's arrays: dense, row-major, little-endian, and packed if narrower than a byte.
///
/// An input that is aliased to an output is not read. Its slice may be empty, and the output
/// holds its contents on entry.
#[derive(Debug, Default)]
pub struct Buffers<'a> {
    /// One for each of the launch's inputs, in order, and of exactly its size.
    pub inputs: Vec<&'a [u8]>,
    /// Likewise for its outputs, which the run writes in place.
    pub outputs: Vec<&'a mut [u8]>,
}

/// What a finding does to a run that could go on. One that cannot, such as a deadlock, always stops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Checks {
    /// The first error ends the run. Warnings go into the [`Report`].
    #[default]
    Raise,
    /// Errors too go into the [`Report`], and the run goes on.
    Warn,
    /// Such findings are dropped, and some are not even looked for.
    Off,
}

/// What a launch's [`Verdict`] must say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Require {
    /// That it is proved deterministic.
    Deterministic,
}

/// How to run a kernel. Start from `Options::default()`, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// By default, the first error ends the run.
    pub checks: Checks,
    /// Whether to hold the kernel to the letter of the manual, where working kernels depart from it.
    pub strict: bool,
    /// In place of the one that the launch names, or that its module is presumed to have.
    pub producer: Option<Producer>,
    /// Findings to drop, unless they leave the kernel no way to go on.
    pub ignore: Vec<Ignore>,
    /// From a baseline. An error that matches one is reported, and the kernel goes on.
    #[doc(hidden)]
    pub known: Vec<Known>,
    /// Picks among the legal schedules.
    pub seed: u64,
    /// How many clusters a GPU holds at once, in place of the number that the target would.
    pub resident_clusters: Option<std::num::NonZeroU32>,
    /// How many instructions a GPU's cluster, or one grid step of a TPU, may run. By default, 250 million.
    pub step_limit: Option<std::num::NonZeroU64>,
    /// A launch that ends without this verdict is an error, whatever `checks` and `ignore` say.
    pub require: Option<Require>,
    /// A launch that ends and is not proved runs again under so many of the exploring seeds, from
    /// 9,000,000,000 on. Their findings are reported, or else the first element whose bits differ.
    /// The buffers stay as the first run left them.
    pub schedules: u32,
    /// Keep a clone, to end the run from another thread.
    pub interrupt: Interrupt,
    /// Keep a clone, to follow the run from another thread.
    pub progress: Progress,
    #[doc(hidden)]
    pub probe: Option<Arc<Probe>>,
    #[doc(hidden)]
    pub handover: Option<Arc<crate::handover::Handover>>,
    /// What the buffers have of unwritten bytes at the start: all outputs, and then all inputs.
    #[doc(hidden)]
    pub unwritten: Arc<[Vec<Stretch>]>,
    /// Whether a journal tells exactly which bytes were read and written.
    #[doc(hidden)]
    pub notes_uses: bool,
    /// Whether the launch may start before the kernel ahead of it has ended, which is not modelled.
    #[doc(hidden)]
    pub starts_early: bool,
}

impl Options {
    pub(crate) fn step_limit(&self) -> u64 {
        self.step_limit.map_or(250_000_000, u64::from)
    }

    /// `who` has reached the step limit.
    pub(crate) fn overrun(&self, who: &str) -> Fault {
        let message = format!(
            "{who} has not ended within the step limit of {} instructions",
            self.step_limit()
        );
        Fault::new(Kind::ResourceLimit, message).with_help(
            "if this loop does end, raise `step_limit`, or `--step-limit` on the command line",
        )
    }

    #[doc(hidden)]
    pub fn ignores(&self, finding: &Finding) -> bool {
        self.ignore.iter().any(|ignore| ignore.covers(finding))
    }

    #[doc(hidden)]
    pub fn stops_at(&self, finding: &Finding) -> bool {
        let is_known = || self.known.iter().any(|known| known.covers(finding));
        self.checks == Checks::Raise && finding.severity == Severity::Error && !is_known()
    }
}

/// Findings of one kind that have either of their sides on one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ignore {
    /// Findings of other kinds on that line are kept.
    pub kind: Kind,
    /// The file's path, or its last components.
    pub file: String,
    /// Counted from 1.
    pub line: u32,
}

impl Ignore {
    fn covers(&self, finding: &Finding) -> bool {
        let is_here = |party: &Party| party.site.is_at(&self.file, self.line);
        finding.kind == self.kind && std::iter::once(&finding.at).chain(&finding.other).any(is_here)
    }
}

/// An entry of a baseline, at the lines that it has now.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Known {
    kind: Kind,
    /// Each has a statement and then its callers, as a file's name and a first and a last line.
    sides: Vec<Vec<(String, u32, u32)>>,
}

impl Known {
    fn covers(&self, finding: &Finding) -> bool {
        let is_at = |side: &[(String, u32, u32)], party: &Party| {
            side.len() == party.site.chain().count()
                && side.iter().zip(party.site.chain()).all(|((file, first, last), site)| {
                    site.is_at(file, site.line.max(*first).min(*last))
                })
        };
        finding.kind == self.kind
            && match (&self.sides[..], &finding.at, &finding.other) {
                ([side], at, None) => is_at(side, at),
                ([a, b], at, Some(other)) => {
                    (is_at(a, at) && is_at(b, other)) || (is_at(b, at) && is_at(a, other))
                }
                _ => false,
            }
    }
}

/// Lets another thread end a run. Clones share one flag.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Soon ends every run that has this flag, and any later one. It cannot be taken back.
    pub fn request(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether this or a clone has had a [`request`](Self::request).
    pub fn is_requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub(crate) fn poll(&self) -> Result<(), Stop> {
        if self.is_requested() { Err(Stop::Interrupted) } else { Ok(()) }
    }
}

/// Lets another thread follow runs through their clusters or grid steps. Clones share the counts.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<[AtomicU64; 2]>);

impl Progress {
    /// The clusters or grid steps that have ended, over all runs so far.
    pub fn done(&self) -> u64 {
        self.0[0].load(Ordering::Relaxed)
    }

    /// What [`done`](Self::done) will reach. It grows as runs start, and if steps must be repeated.
    pub fn total(&self) -> u64 {
        self.0[1].load(Ordering::Relaxed)
    }

    pub(crate) fn advance(&self, count: u64) {
        self.0[0].fetch_add(count, Ordering::Relaxed);
    }

    pub(crate) fn expect(&self, count: u64) {
        self.0[1].fetch_add(count, Ordering::Relaxed);
    }
}

/// What a run produced besides its outputs, whether or not it reached its end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The findings that did not stop the run.
    pub findings: Vec<Finding>,
    /// What the kernel printed.
    pub printed: String,
    /// That of the latest run, if it reached its end.
    pub verdict: Option<Verdict>,
    /// The bytes that the latest run has left unwritten, in order, each with its output's number.
    #[doc(hidden)]
    pub unwritten: Vec<(usize, Range<usize>)>,
    pub(crate) evidence: Evidence,
    index: Index,
}

/// The places of a report's findings, by their line numbers. It is no part of the report's value.
#[derive(Clone, Debug, Default, Eq)]
struct Index {
    places: FxHashMap<[u32; 2], Vec<usize>>,
    count: usize,
}

impl PartialEq for Index {
    fn eq(&self, _: &Index) -> bool {
        true
    }
}

impl Index {
    fn has(&mut self, findings: &[Finding], finding: &Finding) -> bool {
        // Between runs, the report's owner may have taken findings out.
        if self.count > findings.len() {
            *self = Index::default();
        }
        for (place, new) in findings.iter().enumerate().skip(self.count) {
            self.places.entry(new.line_numbers()).or_default().push(place);
        }
        self.count = findings.len();
        let mut places = self.places.get(&finding.line_numbers()).into_iter().flatten();
        places.any(|&place| findings[place].is_repeated_by(finding))
    }
}

impl Report {
    /// Takes a finding after which the kernel could go on, and says whether it does.
    #[doc(hidden)]
    pub fn add(&mut self, finding: Finding, options: &Options) -> Result<(), Stop> {
        self.evidence.doubt_for(&finding);
        if options.checks == Checks::Off || options.ignores(&finding) {
            return Ok(());
        }
        options.probe.iter().for_each(|probe| probe.note_finding(&finding));
        if options.stops_at(&finding) {
            return Err(Stop::Finding(Box::new(finding)));
        }
        if !self.index.has(&self.findings, &finding) {
            self.findings.push(finding);
        }
        Ok(())
    }

    pub(crate) fn leave_unwritten(&mut self, parts: Vec<(usize, Range<usize>)>) {
        self.unwritten.extend(parts);
        self.unwritten.sort_by_key(|(buffer, bytes)| (*buffer, bytes.start));
        self.unwritten.dedup_by(|next, last| {
            let joins = next.0 == last.0 && next.1.start <= last.1.end;
            if joins {
                last.1.end = last.1.end.max(next.1.end);
            }
            joins
        });
    }

    /// Comes after each run of the kernel that is launched at `site`, however it has ended.
    pub(crate) fn conclude(&mut self, has_ended: bool, site: &Site, options: &Options) {
        if options.checks == Checks::Off {
            self.evidence.doubt(site, |at| format!("the launch at {at} has its checks off"));
        }
        if options.starts_early {
            let reason = |at: &str| format!("the launch at {at} may overlap the kernel before it");
            self.evidence.doubt(site, reason);
        }
        let mut evidence = std::mem::take(&mut self.evidence);
        self.unwritten.clear();
        if has_ended {
            self.leave_unwritten(std::mem::take(&mut evidence.unwritten));
        }
        self.verdict = has_ended.then(|| evidence.into_verdict());
    }
}

/// Reports a fault that was found before the run, as `options` ask.
pub fn report_at_launch(
    fault: Fault,
    site: &Site,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    match fault.at(site, Actor::Launch) {
        Stop::Finding(finding) => report.add(*finding, options),
        other => Err(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_keeps_one_finding_for_each_line_even_if_it_is_emptied() {
        let (options, mut report) =
            (Options { checks: Checks::Warn, ..Options::default() }, Report::default());
        let add = |report: &mut Report, file: &str, line| {
            let site = Site::new(file, line);
            report_at_launch(Fault::new(Kind::Race, ""), &site, &options, report).unwrap();
            report.findings.len()
        };
        let places = [("a", 1), ("a", 2), ("b", 1), ("a", 1), ("b", 1)];
        assert_eq!(places.map(|(file, line)| add(&mut report, file, line)), [1, 2, 3, 3, 3]);
        report.findings.clear();
        assert_eq!([1, 1].map(|line| add(&mut report, "b", line)), [1, 1]);
    }
}
