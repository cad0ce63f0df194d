//! The semaphores that TPU kernels hand to each other, and the DMAs in flight on them.
//!
//! On a chip such a semaphore is one place in memory, whichever kernel has it. XLA's CPU backend
//! copies arrays as it likes, so between launches an array holds a *ticket*, and the counts are here.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tilesim_emulator::handover::{Handover, InFlight, Semaphore, Uses};
use tilesim_emulator::{Buffers, Fault, Kind, Options, Report, report_at_launch};
use tilesim_isa::tpu::{Operand, Parameter, Program};

use crate::{Error, Kernel, Outcome, Unsupported};

/// The two highest bits of a ticket. Any other word is a count that no kernel has made.
const TICKET: u32 = 1 << 30;

/// By ticket. A semaphore at zero has no entry.
#[derive(Default)]
pub(crate) struct Semaphores(Mutex<BTreeMap<u32, Entry>>);

#[derive(Default)]
struct Entry {
    count: i64,
    uses: Uses,
    in_flight: Vec<InFlight>,
    /// Whether it is no news that the count is left.
    is_excused: bool,
}

fn new_ticket() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    TICKET | (NEXT.fetch_add(1, Ordering::Relaxed) % TICKET)
}

/// An array is known by where it lies, and by what the DMA has read or written there: XLA may
/// have given its place to another.
fn fingerprint(dma: &InFlight, bytes: &[u8]) -> u64 {
    const SAMPLED_BYTES: usize = 1 << 12;
    let mut hasher = DefaultHasher::new();
    (bytes.as_ptr(), bytes.len()).hash(&mut hasher);
    for bits in dma.bits.first().into_iter().chain(dma.bits.last()) {
        let (start, end) = (bits.start.div_ceil(8) as usize, (bits.end / 8) as usize);
        bytes.get(start..end.min(start + SAMPLED_BYTES)).hash(&mut hasher);
    }
    hasher.finish()
}

/// The buffers that hold semaphores, by the numbers of [`Handover`].
fn holders(program: &Program, devices: usize, buffers: &Buffers) -> Vec<usize> {
    let [outputs, inputs] = [buffers.outputs.len(), buffers.inputs.len()].map(|all| all / devices);
    let alias = |input| program.aliases.iter().find(|pair| pair.0 == input);
    let mut holders = Vec::new();
    for parameter in &program.parameters {
        let (first, stride) = match *parameter {
            Parameter::Semaphores { operand: Operand::Output(at), .. } => (at, outputs),
            Parameter::Semaphores { operand: Operand::Input(at), .. } if alias(at).is_none() => {
                (buffers.outputs.len() + at, inputs)
            }
            _ => continue,
        };
        holders.extend((0..devices).map(|device| first + device * stride));
    }
    holders
}

impl Semaphores {
    fn entries(&self) -> MutexGuard<'_, BTreeMap<u32, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has `run` see counts in place of tickets, and tells it of the DMAs that concern it.
    pub fn around(
        &self,
        kernel: &Kernel,
        mut buffers: Buffers,
        options: &Options,
        run: impl FnOnce(Buffers, &Options) -> Outcome,
    ) -> Outcome {
        let (launch, outputs) = (kernel.launch(), buffers.outputs.len());
        let Some(program) = kernel.tpu_program() else { return run(buffers, options) };
        let holders = holders(program, launch.devices(), &buffers);
        let is_given =
            |at: usize| at >= outputs || launch.starts_defined(at % launch.outputs.len());
        let given = all(&buffers).enumerate().filter(|it| is_given(it.0));
        let (mut tickets, mut counts) = (BTreeMap::new(), BTreeMap::new());
        for (at, bytes) in given.clone().filter(|it| holders.contains(&it.0)) {
            counts.insert(at, self.redeem(at, bytes, &mut tickets));
        }
        let arrays = given.filter(|it| !holders.contains(&it.0));
        let inherited = self.concerning(&tickets, &arrays.collect::<Vec<_>>());
        let handover = Arc::new(Handover { inherited, ..Handover::default() });

        let mut inputs = buffers.inputs.clone();
        for (&at, counts) in &counts {
            match at.checked_sub(outputs) {
                Some(input) => inputs[input] = counts,
                None => buffers.outputs[at].copy_from_slice(counts),
            }
        }
        let lent = buffers.outputs.iter_mut().map(|bytes| &mut **bytes).collect();
        let mut options = options.clone();
        options.handover = Some(Arc::clone(&handover));
        let mut outcome = run(Buffers { inputs, outputs: lent }, &options);
        if outcome.failure.is_none()
            && let Err(what) = self.keep(program, &handover, tickets, &mut buffers)
        {
            let site = launch.call_site.clone();
            outcome.failure = Some(Error::Unsupported(Unsupported { what: what.into(), site }));
        }
        if outcome.failure.is_some() {
            // The program ends here, before its waits.
            self.entries().values_mut().for_each(Entry::abandon);
        }
        outcome
    }

    /// The counts of one buffer. Its tickets are added to `tickets`.
    fn redeem(&self, at: usize, bytes: &[u8], tickets: &mut BTreeMap<Semaphore, u32>) -> Vec<u8> {
        let (entries, mut counts) = (self.entries(), bytes.to_vec());
        for (element, word) in counts.as_chunks_mut().0.iter_mut().enumerate() {
            let ticket = u32::from_le_bytes(*word);
            if ticket / TICKET == 1 {
                tickets.insert((at, element), ticket);
                *word = entries.get(&ticket).map_or(0, |entry| entry.count as u32).to_le_bytes();
            }
        }
        counts
    }

    /// The DMAs that a launch with these semaphores and arrays can await or disturb.
    fn concerning(
        &self,
        tickets: &BTreeMap<Semaphore, u32>,
        arrays: &[(usize, &[u8])],
    ) -> Vec<InFlight> {
        let mut found = Vec::new();
        for (ticket, entry) in self.entries().iter() {
            let semaphore = tickets.iter().find(|it| it.1 == ticket).map(|it| *it.0);
            for dma in &entry.in_flight {
                let same =
                    arrays.iter().filter(|it| dma.fingerprint == Some(fingerprint(dma, it.1)));
                let buffers: Vec<_> = same.map(|it| it.0).collect();
                if semaphore.is_some() || !buffers.is_empty() {
                    found.push(InFlight { semaphore, buffers, ..dma.clone() });
                }
            }
        }
        found
    }

    /// Takes in what a launch has left, and puts tickets into its outputs.
    fn keep(
        &self,
        program: &Program,
        handover: &Handover,
        tickets: BTreeMap<Semaphore, u32>,
        buffers: &mut Buffers,
    ) -> Result<(), &'static str> {
        let (mut entries, left) = (self.entries(), handover.left.get());
        // An empty grid leaves no counts, and an aliased semaphore as it was.
        for (&(at, element), ticket) in tickets.range(..(buffers.outputs.len(), 0)) {
            buffers.outputs[at].as_chunks_mut().0[element] = ticket.to_le_bytes();
        }
        let mut seen = BTreeSet::new();
        for (&semaphore @ (at, element), &count) in handover.counts.get().into_iter().flatten() {
            let given = tickets.get(&semaphore).copied();
            let ticket = given.unwrap_or_else(new_ticket);
            match buffers.outputs.get_mut(at) {
                Some(bytes) => bytes.as_chunks_mut().0[element] = ticket.to_le_bytes(),
                None if given.is_none() && count != 0 => {
                    return Err("signals left on an input that no kernel has returned");
                }
                None => {}
            }
            if !seen.insert(ticket) {
                return Err("one semaphore as two operands of a kernel");
            }
            let mut entry = entries.remove(&ticket).unwrap_or_default();
            if count == 0 {
                continue;
            }
            if let Some(uses) = left.and_then(|left| left.uses.get(&semaphore)).cloned() {
                entry.is_excused = program.may_leave_signals;
                entry.uses = match uses.signal {
                    Some(_) => uses,
                    None => Uses { wait: uses.wait, ..entry.uses },
                };
            }
            let own = left.iter().flat_map(|left| &left.in_flight);
            let own = own.filter(|dma| dma.semaphore == Some(semaphore)).map(|dma| {
                let array = || Some(fingerprint(dma, all(buffers).nth(*dma.buffers.first()?)?));
                InFlight { fingerprint: dma.fingerprint.or_else(array), ..dma.clone() }
            });
            entries.insert(ticket, Entry { count, in_flight: own.collect(), ..entry });
        }
        Ok(())
    }

    /// Reports, once, each semaphore that is not zero when the program has ended.
    pub fn report_left(&self, options: &Options, report: &mut Report) -> Result<(), Error> {
        let mut left = Vec::new();
        for entry in self.entries().values_mut() {
            left.extend(
                entry
                    .uses
                    .signal
                    .clone()
                    .filter(|_| !entry.is_excused)
                    .map(|signal| (entry.fault(), signal)),
            );
            entry.abandon();
        }
        for (fault, signal) in left {
            report_at_launch(fault, &signal.site, options, report)?;
        }
        Ok(())
    }
}

impl Entry {
    fn abandon(&mut self) {
        self.is_excused = true;
        self.in_flight.clear();
    }

    fn fault(&self) -> Fault {
        let Entry { count, uses: Uses { name, by_dma, wait, .. }, .. } = self;
        let unit = if *by_dma { " bytes" } else { "" };
        let message = format!(
            "the semaphore {name} still holds {count}{unit} when the last kernel has ended"
        );
        let fault = Fault::new(Kind::BarrierMisuse, message);
        match wait {
            Some(wait) => fault.with_other(wait.clone()).with_help(
                "give every `start()` a `wait()` of the same size, and wait for every signal",
            ),
            None => fault
                .with_note(
                    "JAX drops a kernel whose results are unused, unless it `has_side_effects`",
                )
                .with_help("pass the semaphore to a kernel that waits on it"),
        }
    }
}

/// By the numbers of [`Handover`].
fn all<'b>(buffers: &'b Buffers) -> impl Iterator<Item = &'b [u8]> + Clone {
    buffers.outputs.iter().map(|bytes| &**bytes).chain(buffers.inputs.iter().map(|bytes| &**bytes))
}
