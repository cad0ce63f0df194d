//! A device, as one program sees it: it runs launches, and remembers what they have shown.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tilesim_emulator::{Buffers, Finding, Kind, Options, Report, Severity, has_room};
use tilesim_frontend::Launch;

use crate::allocation::Allocation;
use crate::error::Error;
use crate::fills::{self, Fills};
use crate::inspect::Settings;
use crate::kept::{self, Contents, Kept};
use crate::kernel::{Kernel, defined};
use crate::marks::Marks;
use crate::module::{Ended, HostArray, Module};
use crate::outcome::Outcome;
use crate::semaphores::Semaphores;

/// So much of the first launches' inputs is kept by default.
const BUDGET_BYTES: usize = 64 << 20;

/// Stands for all the devices of a mesh, since a finding is listed once among them.
pub struct Device {
    pub settings: Settings,
    pub marks: Marks,
    pub fills: Fills,
    /// Whether all launches keep their inputs, or none. By default, the first, and those with a
    /// new finding.
    keeps: Option<bool>,
    history: Mutex<History>,
    semaphores: Semaphores,
}

type Line = (String, u32);

#[derive(Default)]
struct History {
    kept_bytes: usize,
    /// Findings of one kind at one pair of lines are the same. Each says whether it ended a launch.
    seen: HashSet<(bool, Kind, Severity, [Vec<Line>; 2])>,
}

impl Device {
    pub fn new(settings: Settings, keeps: Option<bool>) -> Device {
        Device {
            settings,
            marks: Marks::default(),
            fills: Fills::default(),
            keeps,
            history: Mutex::default(),
            semaphores: Semaphores::default(),
        }
    }

    /// Runs a kernel in place. `place` is that in a mesh whose devices each run it on their own.
    pub fn run(
        &self,
        kernel: &Kernel,
        buffers: Buffers,
        place: Option<usize>,
        options: &Options,
    ) -> Outcome {
        let run =
            |buffers: Buffers, options: &Options| self.run_alone(kernel, buffers, place, options);
        self.semaphores.around(kernel, buffers, options, run)
    }

    /// Reports the DMAs and signals that kernels have left to later ones, which never came.
    pub fn end_program(&self, options: &Options) -> Outcome {
        let mut report = Report::default();
        let result = self.semaphores.report_left(options, &mut report);
        self.collect(&result, &report).0
    }

    fn run_alone(
        &self,
        kernel: &Kernel,
        mut buffers: Buffers,
        place: Option<usize>,
        options: &Options,
    ) -> Outcome {
        let launch = kernel.shared_launch();
        let size = defined(launch, &buffers).iter().flatten().map(|it| it.len()).sum();
        let copy = |buffers: &Buffers| kept::copied(defined(launch, buffers));
        let mut copies = self.may_keep(size, false).then(|| copy(&buffers));
        let (fills, mut options) = (self.fills.all(), options.clone());
        options.unwritten = fills::find(&fills, launch, &buffers);
        let has_fills = options.unwritten.iter().any(|it| !it.is_empty());
        let (fills, options) = (if has_fills { fills } else { Vec::new() }, &options);

        let outputs = buffers.outputs.iter_mut().map(|bytes| &mut **bytes).collect();
        let (lent, mut report) =
            (Buffers { inputs: buffers.inputs.clone(), outputs }, Report::default());
        let result = match place {
            Some(place) => kernel.run_on(place, lent, options, &mut report),
            None => kernel.run(lent, options, &mut report),
        };
        self.fills.leave(launch, &mut buffers.outputs, &report.unwritten);
        let (outcome, is_news) = self.collect(&result, &report);
        // The inputs are still there, unless the kernel has worked in place.
        let is_intact = !(0..launch.outputs.len()).any(|at| launch.starts_defined(at));
        if copies.is_none() && is_intact && is_news && self.may_keep(size, true) {
            copies = Some(copy(&buffers));
        }
        let kept = copies.map(|copies| Kept {
            device: place,
            fills,
            ..self.kept(Arc::clone(launch), copies, &result)
        });
        Outcome { kept, ..outcome }
    }

    /// Launches an entry of a module. See [`Module`] for the arguments. An error means that nothing ran.
    pub fn launch(
        &self,
        module: &Module,
        launch: Launch,
        allocations: Vec<Allocation>,
        reachable: impl FnOnce() -> Vec<HostArray>,
        options: &Options,
    ) -> Result<Outcome, Error> {
        Ok(self.launch_then(module, launch, allocations, reachable, options, |_| ())?.0)
    }

    pub(crate) fn launch_then<T>(
        &self,
        module: &Module,
        launch: Launch,
        allocations: Vec<Allocation>,
        reachable: impl FnOnce() -> Vec<HostArray>,
        options: &Options,
        then: impl FnOnce(&Ended) -> T,
    ) -> Result<(Outcome, T), Error> {
        module.launch(launch, allocations, reachable, &self.marks, options, |ended| {
            let (outcome, is_news) = self.collect(ended.result, ended.report);
            let needed = kept::needed(&ended, self.keeps == Some(true));
            let size = needed.iter().flatten().map(|part| part.len()).sum();
            let kept = self.may_keep(size, is_news).then(|| {
                let copies = [Vec::new(), kept::rewound(&ended, needed)];
                let text = Some(Arc::clone(module.text()));
                Kept { text, ..self.kept(ended.launch.clone().into(), copies, ended.result) }
            });
            (Outcome { kept, ..outcome }, then(&ended))
        })
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn may_keep(&self, bytes: usize, is_news: bool) -> bool {
        let mut history = self.history();
        let is_in_budget = history.kept_bytes + bytes <= BUDGET_BYTES;
        history.kept_bytes += if is_in_budget { bytes } else { 0 };
        self.keeps.unwrap_or(is_in_budget || is_news) && has_room(bytes as u64)
    }

    fn kept(
        &self,
        launch: Arc<Launch>,
        buffers: [Vec<Contents>; 2],
        result: &Result<(), Error>,
    ) -> Kept {
        let mut settings = self.settings.clone();
        // A fault of another schedule is replayed under that one, to show its memory and its events.
        if let Err(Error::Finding(fault)) = result
            && fault.kind != Kind::Nondeterministic
        {
            settings.seed = fault.seed.unwrap_or(settings.seed);
        }
        Kept { launch, text: None, settings, device: None, fills: Vec::new(), buffers }
    }

    /// Also says whether the launch has shown anything new.
    pub(crate) fn collect(&self, result: &Result<(), Error>, report: &Report) -> (Outcome, bool) {
        let seen = &mut self.history().seen;
        let mut is_new = |has_ended, finding: &Finding| {
            let (kind, severity, lines) = finding.identity();
            let lines = lines
                .map(|side| side.iter().map(|&(file, line)| (file.to_owned(), line)).collect());
            seen.insert((has_ended, kind, severity, lines))
        };
        let findings: Vec<_> =
            report.findings.iter().filter(|it| is_new(false, it)).cloned().collect();
        let is_news = matches!(result, Err(Error::Finding(last)) if is_new(true, last));
        let is_news = is_news || !findings.is_empty();
        let (printed, failure) = (report.printed.clone(), result.clone().err());
        (
            Outcome { findings, printed, failure, verdict: report.verdict.clone(), kept: None },
            is_news,
        )
    }
}
