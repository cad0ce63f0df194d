//! A launch with all that it takes to run it again.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilesim_emulator::probe::{Buffer, History, Probe};

use super::sources::Sources;
use crate::fills::{self, Fill};
use crate::report::render_over;
use crate::{Buffers, Checks, Error, Finding, Ignore, Kernel, Launch, Options, Report, Require};

/// A replay's memory shows so much of the launch's arrays.
const SHOWN_BYTES: usize = 32 << 20;

/// The options that decide a run's outcome.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub checks: Checks,
    pub strict: bool,
    pub ignore: Vec<Ignore>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub known: Vec<tilesim_emulator::Known>,
    pub seed: u64,
    pub resident_clusters: Option<NonZeroU32>,
    pub stop_at_nan: bool,
    #[serde(default)]
    pub step_limit: Option<NonZeroU64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub require: Option<Require>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedules: Option<NonZeroU32>,
}

impl Settings {
    /// The probe is left out if it has nothing to do.
    pub fn options(&self, mut probe: Probe) -> Options {
        let mut options = Options::default();
        (options.checks, options.strict, options.seed) = (self.checks, self.strict, self.seed);
        (options.ignore, options.resident_clusters) = (self.ignore.clone(), self.resident_clusters);
        (options.step_limit, options.known) = (self.step_limit, self.known.clone());
        (options.require, options.schedules) = (self.require, self.schedules.map_or(0, u32::from));
        probe.stops_at_nan = self.stop_at_nan;
        options.probe = probe.has_work().then(|| Arc::new(probe));
        options
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Capture {
    pub(super) version: u32,
    pub launch: Launch,
    pub settings: Settings,
    /// The one of several devices that ran the launch on its own.
    pub(super) device: Option<usize>,
    pub(super) sources: Sources,
    /// By these, the arrays show which of their elements were unwritten.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) fills: Vec<Fill>,
    /// As [`Buffers`] has them. An aliased input is empty, and so is an output that starts unwritten.
    #[serde(skip)]
    pub inputs: Vec<Vec<u8>>,
    #[serde(skip)]
    pub outputs: Vec<Vec<u8>>,
}

pub struct Replay {
    pub outputs: Vec<Vec<u8>>,
    pub report: Report,
    pub failure: Option<Error>,
    /// Empty unless the options had a recording probe.
    pub history: History,
    pub(super) launch: Launch,
    pub(super) seed: u64,
    pub(super) sources: Sources,
}

impl Capture {
    pub(super) const VERSION: u32 = 1;

    /// `inputs` and `outputs` are as they were before the run. `read` gives a source file's text.
    pub fn new(
        launch: Launch,
        settings: Settings,
        device: Option<usize>,
        [inputs, outputs]: [Vec<Vec<u8>>; 2],
        mut read: impl FnMut(&str) -> Option<String>,
    ) -> Capture {
        let kernel = Kernel::lower(launch.clone());
        let refused = match &kernel {
            Err(Error::Finding(finding)) => Some(&finding.at.site),
            _ => None,
        };
        let sites = kernel.iter().flat_map(|kernel| kernel.sites().iter()).chain(refused);
        let read = |file: &str| launch.own_text(file).map(str::to_owned).or_else(|| read(file));
        let sources = Sources::around(sites.chain([&launch.call_site]), read);
        Capture {
            version: Capture::VERSION,
            launch,
            settings,
            device,
            sources,
            fills: Vec::new(),
            inputs,
            outputs,
        }
    }

    /// `options` are those of [`Settings::options`].
    pub fn replay(&self, options: &Options) -> Replay {
        let (mut outputs, mut report) = (Vec::new(), Report::default());
        let result = self.run(&mut outputs, options, &mut report);
        let mut history =
            options.probe.as_ref().map(|probe| probe.take_history()).unwrap_or_default();
        if self.launch.ptx.is_some() {
            self.show_arrays(&outputs, &mut history);
        }
        Replay {
            outputs,
            report,
            failure: result.err(),
            history,
            launch: self.launch.clone(),
            seed: options.seed,
            sources: self.sources.clone(),
        }
    }

    /// Adds to the on-chip memories each array that there is room for, as the run has left it.
    fn show_arrays(&self, outputs: &[Vec<u8>], history: &mut History) {
        let Some(memory) = history.memory.as_mut().and_then(|it| Arc::get_mut(&mut it.1)) else {
            return;
        };
        let (arrays, mut room) = (self.launch.outputs.iter().zip(outputs), SHOWN_BYTES);
        for ((array, bytes), unwritten) in arrays.zip(&history.unwritten) {
            let (Some(name), Some(rest)) = (&array.name, room.checked_sub(bytes.len())) else {
                continue;
            };
            memory.buffers.extend(Buffer::global(
                name,
                array.dtype,
                &array.shape,
                bytes,
                unwritten,
            ));
            room = rest;
        }
    }

    fn run(
        &self,
        outputs: &mut Vec<Vec<u8>>,
        options: &Options,
        report: &mut Report,
    ) -> Result<(), Error> {
        let arrays = self.launch.outputs.iter().cycle().take(self.outputs.len());
        let sizes = arrays.map(|array| array.dtype.bytes(&array.shape).unwrap_or_default());
        let total = sizes.clone().fold(0, u64::saturating_add);
        // The checker's records and the summaries take more than the outputs themselves.
        if !tilesim_emulator::has_room(total.saturating_mul(2)) {
            return Err(Error::Invalid(format!("there is no memory for outputs of {total} bytes")));
        }
        outputs.clone_from(&self.outputs);
        outputs.iter_mut().zip(sizes).for_each(|(bytes, size)| bytes.resize(size as usize, 0));
        let buffers = Buffers {
            inputs: self.inputs.iter().map(Vec::as_slice).collect(),
            outputs: outputs.iter_mut().map(Vec::as_mut_slice).collect(),
        };
        let kernel = Kernel::lower(self.launch.clone())?;
        let options = &mut options.clone();
        options.unwritten = fills::find(&self.fills, &self.launch, &buffers);
        match self.device {
            Some(device) => kernel.run_on(device, buffers, options, report),
            None => kernel.run(buffers, options, report),
        }
    }
}

impl Replay {
    /// The one that ended the run comes last.
    pub fn findings(&self) -> impl DoubleEndedIterator<Item = &Finding> {
        let last = match &self.failure {
            Some(Error::Finding(finding)) => Some(&**finding),
            _ => None,
        };
        self.report.findings.iter().chain(last)
    }

    /// A finding's report, over the source that the capture holds.
    pub fn render(&self, finding: &Finding) -> String {
        render_over(finding, Some(self.seed), |file, lines| self.sources.text(file, lines))
    }
}
