//! A kernel's launch: what the driver refuses, which of its parameters are pointers, and its run.

use std::sync::Arc;

use tilesim_emulator::gpu::Use;
use tilesim_emulator::{Actor, Checks, Fault, Finding, Kind, Stop};
use tilesim_frontend::{Launch, Param, Pointer, PtxCall};
use tilesim_isa::Producer;
use tilesim_isa::gpu::{LANES, Shape, product};

use super::State;
use super::call::{Answer, Call, Code, Launched, Notice};
use super::function::Function;
use super::history::Footprint;
use super::memory::{Block, MemoryKind};
use super::repeats::Key;
use super::work::Step;
use crate::allocation::Allocation;
use crate::error::Error;
use crate::module::Ended;
use crate::outcome::Outcome;

const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
/// Even with 255 registers each, so many threads fit a multiprocessor.
const THREADS_THAT_ALWAYS_FIT: u32 = 8 * LANES as u32;

#[derive(Clone)]
pub struct KernelLaunch {
    pub function: Arc<Function>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: Option<[u32; 3]>,
    /// Of dynamic shared memory.
    pub shared_bytes: usize,
    pub is_cooperative: bool,
    /// By programmatic stream serialization.
    pub may_start_early: bool,
    /// As the function's signature lays them out.
    pub parameters: Vec<u8>,
}

impl KernelLaunch {
    pub fn cluster_or_default(&self) -> Option<[u32; 3]> {
        let own = self.function.attributes().cluster;
        self.cluster.into_iter().chain([own]).find(|sizes| !sizes.contains(&0))
    }

    /// On one multiprocessor.
    pub fn resident_blocks(&self) -> u32 {
        self.function.resident_blocks(product(self.block), self.shared_bytes)
    }

    /// The error that CUDA returns, what is wrong, and how to mend it.
    fn refusal(&self) -> Option<(Code, String, &'static str)> {
        let &KernelLaunch { ref function, grid, block, shared_bytes, .. } = self;
        let (chip, signature, threads) = (function.chip, &function.signature, product(block));
        let (most_shared, cluster) =
            (function.attributes().max_dynamic_shared_bytes, self.cluster_or_default());
        let exceeds =
            |sizes: [u32; 3], most: [u32; 3]| (0..3).any(|it| !(1..=most[it]).contains(&sizes[it]));
        let most_threads = signature.max_threads.unwrap_or(u32::MAX).min(chip.threads_per_block);
        Some(if exceeds(grid, Shape::MAX_GRID) {
            let cause = format!(
                "a grid of {grid:?} blocks, but the sizes go from 1 to {:?}",
                Shape::MAX_GRID
            );
            (
                Code::InvalidConfiguration,
                cause,
                "skip a launch that has no work, and put the longest axis along x",
            )
        } else if exceeds(block, MAX_BLOCK) || threads > most_threads {
            let cause = format!(
                "blocks of {block:?} threads, but may have 1 to {most_threads}, and 64 along z"
            );
            let is_legal = !exceeds(block, MAX_BLOCK) && threads <= chip.threads_per_block;
            let code = if is_legal { Code::InvalidValue } else { Code::InvalidConfiguration };
            (code, cause, "use smaller blocks, within any `__launch_bounds__`")
        } else if shared_bytes > most_shared as usize {
            let cause = format!(
                "{shared_bytes} bytes of dynamic shared memory, but may have {most_shared}"
            );
            let help = "raise the limit with `cudaFuncSetAttribute` and `cudaFuncAttributeMaxDynamicSharedMemorySize`";
            (Code::InvalidValue, cause, help)
        } else if threads > THREADS_THAT_ALWAYS_FIT
            && signature.max_threads.is_none()
            && threads > function.max_threads()
        {
            let cause = format!(
                "{threads} threads in a block, but its registers allow {}",
                function.max_threads()
            );
            (
                Code::LaunchOutOfResources,
                cause,
                "use smaller blocks, or give the kernel `__launch_bounds__`",
            )
        } else if let Some(cluster) = cluster.filter(|&it| product(it) > function.max_cluster()) {
            let cause =
                format!("clusters of {cluster:?} blocks, but may have {}", function.max_cluster());
            let help =
                "use smaller clusters, or set `cudaFuncAttributeNonPortableClusterSizeAllowed`";
            (Code::InvalidClusterSize, cause, help)
        } else if let Some(cluster) =
            cluster.filter(|it| (0..3).any(|axis| grid[axis] % it[axis] != 0))
        {
            let cause = format!(
                "a grid of {grid:?} blocks, which does not split into clusters of {cluster:?}"
            );
            (Code::InvalidClusterSize, cause, "round the grid up to whole clusters")
        } else if signature.cluster.is_some_and(|it| Some(it) != cluster)
            || (signature.needs_cluster && cluster.is_none())
        {
            let cause = "a cluster size that differs from its `__cluster_dims__`".into();
            (
                Code::InvalidClusterSize,
                cause,
                "launch it with the kernel's own cluster size, or remove `__cluster_dims__`",
            )
        } else if self.is_cooperative {
            let fitting = self.resident_blocks() * chip.multiprocessors;
            let cause = format!(
                "{} cooperating blocks, but the target holds {fitting} at once",
                product(grid)
            );
            let help = "size the grid with `cudaOccupancyMaxActiveBlocksPerMultiprocessor`";
            (product(grid) > fitting).then_some((Code::CooperativeLaunchTooLarge, cause, help))?
        } else {
            return None;
        })
    }
}

/// What a chip would give for it. Where a chip would go on or hang, it is the general one.
fn code_of(error: &Error) -> Code {
    let Error::Finding(finding) = error else { return Code::NotSupported };
    let says = |words| finding.message.contains(words);
    match finding.kind {
        Kind::OutOfBounds => Code::IllegalAddress,
        Kind::Assertion if says("assert") => Code::Assert,
        Kind::IllegalInstruction if says("bytes past one") => Code::MisalignedAddress,
        Kind::IllegalInstruction => Code::IllegalInstruction,
        Kind::ResourceLimit if says("tensor memory") && says("exit") => Code::TensorMemoryLeak,
        _ => Code::LaunchFailure,
    }
}

/// Also says whether that is all: the blocks of the heap are not followed.
fn footprint_of(ended: &Ended) -> (Footprint, bool) {
    let (mut footprint, mut is_whole) = (Footprint::default(), true);
    let addresses = ended.launch.ptx.iter().flat_map(|call| &call.addresses);
    for (buffer, (&base, array)) in addresses.zip(&ended.launch.outputs).enumerate() {
        if array.name.as_deref() == Some(tilesim_isa::gpu::heap::NAME) {
            is_whole &= ended.journal.touched(buffer).next().is_none();
            continue;
        }
        for (how, unless) in [
            (Use::Read, &[Use::AtomicRead][..]),
            (Use::Write, &[]),
            (Use::AtomicRead, &[]),
            (Use::AtomicWrite, &[]),
        ] {
            let runs = ended.journal.used(buffer, how, unless).into_iter();
            footprint.add(how, runs.map(|it| base + it.start as u64..base + it.end as u64));
        }
    }
    (footprint, is_whole)
}

impl State {
    pub(super) fn admit(&mut self, launch: &KernelLaunch, call: &Call) -> Answer {
        let Some((code, cause, help)) = launch.refusal() else { return Ok(()) };
        let message = format!("the launch of `{}` has {cause}", launch.function.name);
        let fault = Fault::new(Kind::ResourceLimit, message).with_help(help);
        let mut finding =
            call.finding(fault.with_note("CUDA refuses the launch, so the kernel does not run"));
        finding.at.actor = Actor::Launch;
        self.report(finding);
        Err(code)
    }

    fn can_reach(&self, block: &Block, gpu: usize) -> bool {
        let is_own =
            !matches!(block.kind, MemoryKind::Device | MemoryKind::Variable) || block.gpu == gpu;
        is_own || self.memory.peers.contains(&[gpu, block.gpu])
    }

    /// Parameters are only bytes, so a word that points into an allocation is taken for a pointer.
    fn describe(&self, kernel: &KernelLaunch, call: &Call) -> (Launch, Vec<Allocation>) {
        let (function, mut blocks) = (&kernel.function, Vec::<&Block>::new());
        let mut params = Vec::new();
        for place in &function.signature.parameters {
            let (bytes, mut members) = (&kernel.parameters[place.clone()], Vec::new());
            let mut plain = 0;
            for (at, word) in
                bytes.as_chunks::<8>().0.iter().enumerate().filter(|_| place.start % 8 == 0)
            {
                let address = u64::from_le_bytes(*word);
                let reached =
                    self.memory.pointed_to(address).filter(|it| self.can_reach(it, call.gpu));
                // Variables may share a name, and the launch finds them by their addresses.
                let Some(block) = reached.filter(|it| it.kind != MemoryKind::Variable) else {
                    continue;
                };
                if !blocks.iter().any(|it| std::ptr::eq(*it, block)) {
                    blocks.push(block);
                }
                let name = block.array.name.as_deref().unwrap_or_default();
                let mut pointer = Pointer::new(name, block.array.dtype, &block.array.shape);
                pointer.offset = address - block.addresses().start + block.memory.lead() as u64;
                members
                    .extend([Param::Bytes(bytes[plain..8 * at].to_vec()), Param::Buffer(pointer)]);
                plain = 8 * (at + 1);
            }
            let rest = Param::Bytes(bytes[plain..].to_vec());
            params.push(if members.is_empty() {
                rest
            } else {
                Param::Struct([members, vec![rest]].concat())
            });
        }
        let mut ptx = PtxCall::new(&function.symbol, &kernel.grid, &kernel.block, params);
        ptx.cluster = kernel.cluster_or_default().map(Vec::from);
        (ptx.shared_bytes, ptx.cooperative) = (kernel.shared_bytes as u32, kernel.is_cooperative);
        ptx.registers = kernel.is_cooperative.then(|| function.registers()).flatten();
        (ptx.file, ptx.complete) = (Some(function.module.file().into()), true);
        ptx.producer = Some(Producer::Cuda);
        let mut launch = Launch::of_ptx(self.target, String::new(), ptx);
        (launch.name, launch.call_site) = (function.name.clone(), call.site.clone());
        (launch, blocks.into_iter().map(|it| it.memory).collect())
    }

    pub(super) fn run_kernel(&mut self, kernel: &KernelLaunch, step: &Step) -> Answer {
        let key = Key::of(kernel, step);
        if let Some((launched, outcome, footprint)) = self.repeat(&key) {
            return self.conclude(Some(launched), outcome, &footprint, step);
        }
        let inputs = self.digest_inputs(&key);
        let (launch, allocations) = self.describe(kernel, &step.call);
        let mut options = self.options.clone();
        (options.notes_uses, options.starts_early) = (true, step.starts_early);
        let reachable = || {
            let blocks = self.memory.all().filter(|it| self.can_reach(it, step.call.gpu));
            blocks.map(|it| (it.array.clone(), it.memory)).collect()
        };
        let (module, described) = (&kernel.function.module, Arc::new(launch.clone()));
        let ran =
            self.device.launch_then(module, launch, allocations, reachable, &options, footprint_of);
        let (outcome, (footprint, is_whole), launched) = match ran {
            Ok((outcome, footprint)) => {
                let launched = Launched {
                    launch: described,
                    ptx: Arc::clone(module.text()),
                    is_repeat: false,
                };
                (outcome, footprint, Some(launched))
            }
            Err(error) => {
                (Outcome { failure: Some(error), ..Outcome::default() }, Default::default(), None)
            }
        };
        let footprint = Arc::new(footprint);
        if let (Some(launched), true, None) = (&launched, is_whole, &outcome.failure) {
            self.remember(key, inputs, launched, &outcome, &footprint);
        }
        self.conclude(launched, outcome, &footprint, step)
    }

    fn conclude(
        &mut self,
        launch: Option<Launched>,
        mut outcome: Outcome,
        footprint: &Footprint,
        step: &Step,
    ) -> Answer {
        if let Some(Error::Finding(last)) = &mut outcome.failure {
            self.explain(last, step);
        }
        outcome.findings.iter_mut().for_each(|finding| self.explain(finding, step));
        let code = outcome.failure.as_ref().map(code_of);
        if code.is_some() || self.is_guest {
            self.flush_prints();
        } else {
            self.printed += &std::mem::take(&mut outcome.printed);
        }
        let (answer, is_contested) = match code {
            Some(code) => (self.stop(code), false),
            None if self.options.checks == Checks::Off => (Ok(()), false),
            None => self.touch(step, footprint),
        };
        if let Some(verdict) = outcome.verdict.as_mut().filter(|_| is_contested) {
            let site = &step.call.site;
            verdict.doubt(
                site,
                format!("the launch at {site:#} shares bytes with work that may overlap it"),
            );
        }
        self.notices.push(Notice { launch, outcome });
        answer
    }

    /// Adds what only the host knows.
    fn explain(&self, finding: &mut Finding, step: &Step) {
        let fault = finding.address.map(|address| match self.memory.at(address) {
            Some(block) => {
                let message =
                    format!("the kernel uses {}, which is on GPU {}", block.name(), block.gpu);
                Fault::new(Kind::OutOfBounds, message)
                    .with_help("call `cudaDeviceEnablePeerAccess` first")
            }
            None => self.memory.stray(address, "the kernel"),
        });
        if let Some(Stop::Finding(mut better)) =
            fault.map(|it| it.at(&finding.at.site, Actor::Launch))
        {
            (better.at, better.seed) = (finding.at.clone(), finding.seed);
            better.help = better.help.or(finding.help.take());
            *finding = *better;
        }
        finding.notes.push(format!(
            "the kernel is {}, launched at {:#}",
            step.describe(),
            step.call.site
        ));
    }
}
