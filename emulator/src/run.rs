//! What goes into a run of either executor, and what comes out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use serde::{Deserialize, Serialize};
use tilesim_isa::{Site, Unsupported};

use crate::probe::Probe;
use crate::{Actor, Fault, Finding, Kind, Party, Severity};

/// A launch's arrays: dense, row-major, little-endian, and packed if narrower than a byte.
///
/// An input that is aliased to an output is not read. Its slice may be empty, and the output
/// holds its contents on entry.
#[derive(Debug, Default)]
pub struct Buffers<'a> {
    pub inputs: Vec<&'a [u8]>,
    pub outputs: Vec<&'a mut [u8]>,
}

/// What a finding does to a run that could go on. One that cannot, such as a deadlock, always stops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Checks {
    #[default]
    Raise,
    Warn,
    Off,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    pub checks: Checks,
    /// Whether to hold the kernel to the letter of the manual, where working kernels depart from it.
    pub strict: bool,
    /// Findings to drop, unless they leave the kernel no way to go on.
    pub ignore: Vec<Ignore>,
    /// Picks among the legal schedules.
    pub seed: u64,
    /// How many clusters a GPU holds at once, in place of the number that the target would.
    pub resident_clusters: Option<std::num::NonZeroU32>,
    /// How many instructions a GPU's cluster, or one grid step of a TPU, may run. By default, 250 million.
    pub step_limit: Option<std::num::NonZeroU64>,
    pub interrupt: Interrupt,
    pub progress: Progress,
    #[doc(hidden)]
    pub probe: Option<Arc<Probe>>,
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

    pub(crate) fn ignores(&self, finding: &Finding) -> bool {
        self.ignore.iter().any(|ignore| ignore.covers(finding))
    }
}

/// Findings of one kind that have either of their sides on one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ignore {
    pub kind: Kind,
    /// The file's path, or its last components.
    pub file: String,
    pub line: u32,
}

impl Ignore {
    fn covers(&self, finding: &Finding) -> bool {
        let is_here = |party: &Party| party.site.is_at(&self.file, self.line);
        finding.kind == self.kind && std::iter::once(&finding.at).chain(&finding.other).any(is_here)
    }
}

/// Lets another thread end a run. Clones share one flag.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    pub fn request(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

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
    pub fn done(&self) -> u64 {
        self.0[0].load(Ordering::Relaxed)
    }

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

/// Why a run ended early.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stop {
    #[error("{0}")]
    Finding(Box<Finding>),
    #[error(transparent)]
    Unsupported(Unsupported),
    #[error("interrupted")]
    Interrupted,
}

/// What a run produced besides its outputs, whether or not it reached its end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The findings that did not stop the run.
    pub findings: Vec<Finding>,
    /// What the kernel printed.
    pub printed: String,
}

impl Report {
    /// Takes a finding after which the kernel could go on, and says whether it does.
    pub(crate) fn add(&mut self, finding: Finding, options: &Options) -> Result<(), Stop> {
        if options.checks == Checks::Off || options.ignores(&finding) {
            return Ok(());
        }
        options.probe.iter().for_each(|probe| probe.note_finding(&finding));
        if options.checks == Checks::Raise && finding.severity == Severity::Error {
            return Err(Stop::Finding(Box::new(finding)));
        }
        if !self.findings.iter().any(|earlier| earlier.is_repeated_by(&finding)) {
            self.findings.push(finding);
        }
        Ok(())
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
