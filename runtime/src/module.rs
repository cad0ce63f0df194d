//! A loaded PTX module: its variables, which last, and its launches on memory that is lent.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use tilesim_emulator::gpu::{Journal, Lent};
use tilesim_emulator::{Options, Report, StandIn, has_room};
use tilesim_frontend::gpu::{Bound, Global, PtxModule};
use tilesim_frontend::{Array, Launch};
use tilesim_isa::{Target, Unsupported};

use crate::allocation::{Allocation, Loan};
use crate::error::Error;
use crate::kernel::read_ptx;
use crate::marks::Marks;
use crate::schedules;

/// The text of the modules that are remembered. Their programs take some tens of times as much.
const REMEMBERED_BYTES: usize = 8 << 20;

/// What all modules of one text share, the latest last.
static REMEMBERED: Mutex<VecDeque<Arc<Code>>> = Mutex::new(VecDeque::new());

struct Code {
    file: String,
    target: Target,
    ptx: PtxModule,
}

pub struct Module {
    code: Arc<Code>,
    variables: Vec<Allocation>,
    /// The variables' memory, which a launch holds while it runs.
    storage: Mutex<Vec<Vec<u128>>>,
}

/// An array of the host, as a launch describes it.
pub type HostArray = (Array, Allocation);

/// A launch that has run. If it has reached its end, its writes are in place.
pub(crate) struct Ended<'e> {
    /// With the module's variables among its buffers, and without the module's text.
    pub launch: &'e Launch,
    pub buffers: &'e [Lent<'e>],
    pub journal: &'e Journal,
    pub result: &'e Result<(), Error>,
    pub report: &'e Report,
}

impl Code {
    fn of(text: &str, file: &str, target: Target) -> Result<Arc<Code>, Error> {
        let remembered = || REMEMBERED.lock().unwrap_or_else(PoisonError::into_inner);
        let is_it =
            |it: &Arc<Code>| it.target == target && it.file == file && **it.ptx.text() == *text;
        let mut all = remembered();
        if let Some(code) = all.iter().rposition(is_it).and_then(|at| all.remove(at)) {
            all.push_back(Arc::clone(&code));
            return Ok(code);
        }
        drop(all);
        let ptx = read_ptx(text, file, target)?;
        let code = Arc::new(Code { file: file.into(), target, ptx });
        // It would push out all the others, and then itself.
        if text.len() > REMEMBERED_BYTES {
            return Ok(code);
        }
        let mut all = remembered();
        all.push_back(Arc::clone(&code));
        // Even a tiny module has its programs.
        let size = |it: &Arc<Code>| it.ptx.text().len().max(REMEMBERED_BYTES >> 9);
        let mut total: usize = all.iter().map(size).sum();
        while total > REMEMBERED_BYTES {
            total -= all.pop_front().as_ref().map_or(total, size);
        }
        Ok(code)
    }
}

impl Module {
    /// `file` is what findings call the text. One that was loaded lately is not read again.
    #[expect(unsafe_code, reason = "the host reaches variables by their addresses")]
    pub fn load(text: &str, file: &str, target: Target) -> Result<Module, Error> {
        let code = Code::of(text, file, target)?;
        if !has_room(code.ptx.variables().iter().map(|it| it.bytes as u64).sum()) {
            return Err(Error::Invalid(format!("there is no memory for the variables of {file}")));
        }
        let (mut storage, mut variables) = (Vec::new(), Vec::new());
        for Global { bytes, initial, .. } in code.ptx.variables() {
            let mut words = vec![0u128; bytes.div_ceil(16)];
            for (word, part) in words.iter_mut().zip(initial.chunks(16)) {
                *word = u128::from_ne_bytes(std::array::from_fn(|at| *part.get(at).unwrap_or(&0)));
            }
            let address = words.as_mut_ptr().expose_provenance();
            // SAFETY: the words live as long as the module, and its launches take turns.
            variables.push(unsafe { Allocation::borrow(address, *bytes, true) });
            storage.push(words);
        }
        Ok(Module { code, variables, storage: storage.into() })
    }

    pub fn ptx(&self) -> &PtxModule {
        &self.code.ptx
    }

    pub(crate) fn file(&self) -> &str {
        &self.code.file
    }

    pub(crate) fn text(&self) -> &Arc<str> {
        self.code.ptx.text()
    }

    /// The global and constant variables, each with its memory.
    pub fn variables(&self) -> impl Iterator<Item = (&Global, Allocation)> {
        self.code.ptx.variables().iter().zip(self.variables.iter().copied())
    }

    /// Runs a launch, which has an allocation for each of its outputs. If it does not reach its end,
    /// they and their marks are left as they were. `reachable` gives more arrays, and is asked only if the kernel
    /// follows pointers.
    pub(crate) fn launch<T>(
        &self,
        mut launch: Launch,
        mut allocations: Vec<Allocation>,
        reachable: impl FnOnce() -> Vec<HostArray>,
        marks: &Marks,
        options: &Options,
        then: impl FnOnce(Ended) -> T,
    ) -> Result<T, Error> {
        let _turn = match self.storage.try_lock() {
            _ if self.variables.is_empty() => None,
            Ok(turn) => Some(turn),
            // It may be this very thread, from the callback of a stop.
            Err(_) if options.probe.is_some() => {
                return Err(Error::Invalid("the module's variables are in use".into()));
            }
            Err(_) => Some(self.storage.lock().unwrap_or_else(PoisonError::into_inner)),
        };
        let own = self.variables().map(|(variable, memory)| (variable.array.clone(), memory));
        let variables = join(&mut launch, &mut allocations, own);
        if let Some(call) = &mut launch.ptx {
            call.variables = variables.into_iter().flatten().collect();
        }
        let mut bound = self.bind(&mut launch, &allocations, marks)?;
        let given = allocations.len();
        if bound.follows_pointers() {
            join(&mut launch, &mut allocations, reachable().into_iter());
        }
        if allocations.len() > given {
            self.code.ptx.release(bound);
            bound = self.bind(&mut launch, &allocations, marks)?;
        }

        let name = |at: usize| launch.outputs[at].name.as_deref().unwrap_or_default();
        let read_only: Vec<_> =
            (0..allocations.len()).filter(|&at| !allocations[at].is_writable()).collect();
        let marked: Vec<_> =
            launch.unwritten.keys().map(|&at| (at, allocations[at].range().start)).collect();
        let mut loan = Loan::new(allocations).map_err(|pair| {
            let [one, other] = pair.map(name);
            Error::Invalid(format!(
                "`{one}` overlaps `{other}`, and neither is a view of the other"
            ))
        })?;
        let (mut buffers, mut report) = (loan.buffers(), Report::default());
        let run = |buffers: &mut [Lent], options: &Options, report: &mut Report| {
            let (result, journal) =
                tilesim_emulator::gpu::run_lent(&bound.program, buffers, options, report);
            let written = read_only.iter().copied().find(|&at| journal.has_changed(at));
            let result = match (result, written.map(name)) {
                _ if journal.is_full => Err(Error::Unsupported(Unsupported {
                    what: "a launch that writes so much, in the memory that this process has left"
                        .into(),
                    site: launch.call_site.clone(),
                })),
                (Ok(()), Some(name)) => Err(Error::Invalid(format!(
                    "the kernel writes to `{name}`, which is read-only"
                ))),
                (result, _) => result.map_err(Error::from),
            };
            (result, journal)
        };
        let (mut result, journal) = run(&mut buffers, options, &mut report);
        let has_ended = result.is_ok();
        if has_ended {
            marked.iter().for_each(|&(at, address)| marks.commit(address, &journal.unwritten[at]));
            let stand_ins = || StandIn::all_of(&bound.program.stand_ins, &bound.program.sites);
            report.verdict.iter_mut().for_each(|it| it.stand_ins = stand_ins());
            result = schedules::judge(&launch, options, &mut report, |options, report| {
                let run = |buffers: &mut [Lent]| run(buffers, options, report);
                schedules::rerun_in_place(&launch, &mut buffers, &journal, run)
            });
        } else {
            report.verdict = None;
            journal.undo(&mut buffers);
        }
        self.code.ptx.release(bound);
        let (launch, journal, report) = (&launch, &journal, &report);
        let outcome = then(Ended { launch, buffers: &buffers, journal, result: &result, report });
        if has_ended && loan.has_copies() {
            for (buffer, offset, old) in journal.changes() {
                loan.write_back(buffer, offset..offset + old.len());
            }
        }
        Ok(outcome)
    }

    fn bind(
        &self,
        launch: &mut Launch,
        allocations: &[Allocation],
        marks: &Marks,
    ) -> Result<Bound, Error> {
        let size = |it: &Allocation| Some((it.lead() + it.range().len()) as u64);
        let sizes = launch.outputs.iter().map(|array| array.dtype.bytes(&array.shape));
        if !sizes.eq(allocations.iter().map(size)) {
            return Err(Error::Invalid("the allocations do not fit the launch's buffers".into()));
        }
        let marked =
            allocations.iter().enumerate().filter_map(|(at, it)| Some((at, marks.of(it)?)));
        launch.unwritten = marked.collect();
        let no_call = || Error::Invalid("the launch is not a call of a PTX entry".into());
        let addresses = allocations.iter().map(|it| it.device_range().start - it.lead() as u64);
        launch.ptx.as_mut().ok_or_else(no_call)?.addresses = addresses.collect();
        Ok(self.code.ptx.bind(launch, launch.ptx.as_ref().ok_or_else(no_call)?)?)
    }
}

/// Adds arrays to a launch, and returns the place of each. One that the launch has already is not
/// added again, and one that overlaps another has no place.
fn join(
    launch: &mut Launch,
    allocations: &mut Vec<Allocation>,
    arrays: impl Iterator<Item = HostArray>,
) -> Vec<Option<usize>> {
    let starts = allocations.iter().map(|it| it.range().start).zip(0..);
    let mut by_start: BTreeMap<usize, usize> = starts.collect();
    let place = |(array, memory): HostArray| {
        let range = memory.range();
        let before = by_start.range(..range.end).next_back().map(|(_, &at)| at);
        if let Some(at) = before.filter(|&at| allocations[at].range().end > range.start) {
            return (allocations[at].range() == range).then_some(at);
        }
        by_start.insert(range.start, allocations.len());
        launch.outputs.push(array);
        allocations.push(memory);
        Some(allocations.len() - 1)
    };
    arrays.map(place).collect()
}
