//! Checks that it does not matter which core gets which index of a parallel axis, nor in what order.
//!
//! A value that a core's own buffer carries from index to index is a finding of `definedness`.

use std::collections::BTreeMap;

use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Indexing, MxuQueue, Op, Operand, Parameter};

use super::doubt::Doubt;
use super::reporter::{ByAllocation, Reporter};
use crate::check::Ranges;
use crate::tpu::events::{Direction, Event, Safepoint, Transfer};
use crate::tpu::memory::{View, for_each_run};

/// What has been done to an element, and at which step.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read(u64),
    ReadByMany,
    Written(u64),
}

/// What a core has done under its present parallel index.
#[derive(Default)]
struct Core {
    /// Whether the indices could be shared out in another way.
    has_choice: bool,
    step: Option<u64>,
    /// What the body has added to semaphores and not taken, and the line that added last.
    pending: i64,
    last_signal: Option<SiteId>,
    is_seeded: bool,
    /// The lanes that the present index has put into the matrix units, and not yet taken out.
    pushed: BTreeMap<MxuQueue, usize>,
    last_push: Option<SiteId>,
    /// The windows that have written back since the step began.
    written_back: Vec<usize>,
    /// By window and buffer, what was last fetched from a followed operand.
    fetched: Vec<((usize, usize), SiteId, View)>,
}

pub(super) struct Sharing {
    cores: Vec<Core>,
    /// Whether the running core has a choice.
    is_active: bool,
    /// For the operands in which two indices could meet with no finding.
    uses: ByAllocation<Option<Ranges<Option<Use>>>>,
}

impl Sharing {
    pub fn new(run: &Reporter) -> Sharing {
        let core = |core| {
            let indices = run.grid_of(core).parallel_indices();
            Core { has_choice: indices > run.topology.cores_per_device.into(), ..Core::default() }
        };
        let cores = (0..run.topology.cores()).map(core).collect();
        Sharing { cores, is_active: false, uses: ByAllocation::default() }
    }

    #[inline(always)]
    pub fn observe(&mut self, event: Event, run: &mut Reporter) {
        match event {
            Event::Operand { device, parameter, operand, array, .. } => {
                self.add_operand(device, parameter, operand, array, run);
            }
            Event::Scheduled { core } => self.is_active = self.cores[core as usize].has_choice,
            _ if !self.is_active => {}
            Event::StepEntered(_) => self.enter_step(run),
            Event::Loaded { site, view, .. } => self.touch(site, view, None, false, run),
            Event::Stored { site, view, mask, .. } => {
                self.touch(site, view, mask.map(|mask| mask.1), true, run);
            }
            Event::DmaStarted(transfer) => self.start_dma(transfer, run),
            Event::Signalled { site, amount, .. } => self.signal(site, amount, run),
            Event::Awaited { site: Some(_), amount, .. } => {
                let core = &mut self.cores[run.core as usize];
                core.pending = core.pending.saturating_sub(amount);
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub fn safepoint(&mut self, point: Safepoint, run: &mut Reporter) {
        if !self.is_active {
            return;
        }
        let core = &mut self.cores[run.core as usize];
        match point {
            Safepoint::Before(frame) => {
                let doubt = match &frame.instruction.op {
                    Op::SeedRandom(_) => return core.is_seeded = true,
                    Op::RandomBits { .. } if !core.is_seeded => Doubt::CarriedState,
                    &Op::MxuPush { queue, value, .. } => {
                        for (queue, part) in queue.parts(frame.tiles[value.0].len()) {
                            *core.pushed.entry(queue).or_default() += part.len();
                        }
                        return core.last_push = Some(frame.instruction.site);
                    }
                    Op::MxuPop { queue: queue @ MxuQueue::Loaded { .. }, .. } => {
                        if core.pushed.contains_key(queue) {
                            return;
                        }
                        Doubt::CarriedState
                    }
                    &Op::MxuPop { queue, result, .. } => {
                        for (queue, part) in queue.parts(frame.tiles[result.0].len()) {
                            let held = core.pushed.entry(queue).or_default();
                            *held = held.saturating_sub(part.len());
                        }
                        return;
                    }
                    Op::SemaphoreSignal { peer, .. } if peer.is_named() => Doubt::PeerOfAnyCore,
                    Op::DmaStart(dma) if dma.peer.is_named() => Doubt::PeerOfAnyCore,
                    _ => return,
                };
                run.doubt(frame.instruction.site, doubt);
            }
            // A block belongs to the steps that see it, and not to the one that prefetches it.
            Safepoint::Step { windows, .. } if !core.fetched.is_empty() => {
                let (windows, fetched) = (windows(), std::mem::take(&mut core.fetched));
                for &((window, buffer), site, ref view) in &fetched {
                    if windows[window].active == buffer {
                        self.touch(site, view, None, false, run);
                    }
                }
                self.cores[run.core as usize].fetched = fetched;
            }
            _ => {}
        }
    }

    fn add_operand(
        &mut self,
        device: u32,
        parameter: usize,
        operand: Operand,
        array: &View,
        run: &mut Reporter,
    ) {
        let program = run.program;
        let is_aliased = program.aliases.iter().any(|&(input, output)| {
            [Operand::Input(input), Operand::Output(output)].contains(&operand)
        });
        let is_followed = match (&program.parameters[parameter], operand) {
            (Parameter::Scalars { .. }, _) => {
                let has_rivals = run.grids[device as usize].has_parallel_axis() || run.cores_meet();
                if is_aliased && has_rivals {
                    run.doubt(program.call_site, Doubt::WrittenScalars);
                }
                false
            }
            // To come back to such a block is a finding.
            (Parameter::Block { window, .. }, _) => {
                window.writes_back && (window.fetches || window.indexing != Indexing::Blocked)
            }
            _ => program.body.may_write(parameter),
        };
        self.uses[array.allocation] = (is_followed || is_aliased).then(Ranges::default);
    }

    fn enter_step(&mut self, run: &mut Reporter) {
        let (core, step) = (&mut self.cores[run.core as usize], run.now(SiteId::UNKNOWN).step);
        let grid = run.grid_of(run.core);
        if core.step.replace(step).is_some_and(|last| !grid.share_parallel_index(last, step)) {
            core.is_seeded = false;
            let is_left = |(queue, lanes)| lanes > 0 && !matches!(queue, MxuQueue::Loaded { .. });
            if std::mem::take(&mut core.pushed).into_iter().any(is_left)
                && let Some(site) = core.last_push
            {
                run.doubt(site, Doubt::CarriedState);
            }
            if let Some(site) = core.last_signal.filter(|_| core.pending != 0) {
                run.doubt(site, Doubt::CarriedSignals);
            }
            let windows = run.program.parameters.iter().filter_map(|parameter| match parameter {
                Parameter::Block { window, .. } => Some(window),
                _ => None,
            });
            for (number, window) in windows.enumerate() {
                if window.writes_back && !core.written_back.contains(&number) {
                    run.doubt(window.site, Doubt::SharedBlock);
                }
            }
        }
        core.written_back.clear();
    }

    fn signal(&mut self, site: SiteId, amount: i64, run: &Reporter) {
        let core = &mut self.cores[run.core as usize];
        (core.pending, core.last_signal) = (core.pending.saturating_add(amount), Some(site));
    }

    fn start_dma(&mut self, transfer: &Transfer, run: &mut Reporter) {
        let &Transfer { site, source, target, send_semaphore, amount, pipeline, .. } = transfer;
        let core = &mut self.cores[run.core as usize];
        match pipeline {
            Some(moved) if moved.direction == Direction::Fetch => {
                if self.uses[source.allocation].is_some() {
                    core.fetched.retain(|old| old.0 != (moved.window, moved.buffer));
                    core.fetched.push(((moved.window, moved.buffer), site, source.clone()));
                }
                return;
            }
            Some(moved) => core.written_back.push(moved.window),
            None => self.signal(site, amount << u32::from(send_semaphore.is_some()), run),
        }
        self.touch(site, source, None, false, run);
        self.touch(site, target, None, true, run);
    }

    fn touch(
        &mut self,
        site: SiteId,
        view: &View,
        mask: Option<&[u32]>,
        writes: bool,
        run: &mut Reporter,
    ) {
        let Some(uses) = &mut self.uses[view.allocation] else { return };
        let (grid, step) = (run.grid_of(run.core), run.now(site).step);
        let is_own = |other: u64| grid.share_parallel_index(other, step);
        let mut is_shared = false;
        for_each_run(view, mask, |span| {
            uses.for_each(&span.bits, |_, &old| {
                is_shared |= old.is_some_and(|old| match old {
                    Use::Read(other) => writes && !is_own(other),
                    Use::ReadByMany => writes,
                    Use::Written(other) => !is_own(other),
                });
            });
            uses.update(&span.bits, &mut run.budget, |&old| match old {
                _ if writes => Some(Use::Written(step)),
                None => Some(Use::Read(step)),
                Some(Use::Read(other)) if !is_own(other) => Some(Use::ReadByMany),
                _ => old,
            });
        });
        if is_shared {
            run.doubt(site, Doubt::SharedElements);
        }
    }
}
