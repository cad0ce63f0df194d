//! One TensorCore: its own buffers, its pipeline, and the body at the present step.

use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Buffer, Op, Operand, Parameter, Ref};

use super::Context;
use super::grid::Steps;
use super::handover::Handover;
use super::machine::{Machine, Progress};
use super::memory::Memory;
use super::pipeline::Pipeline;
use super::view::{Index, View};
use super::wait::{Until, Wait};
use crate::{Access, Actor, Fault, Kind, Proxy, Stop};

pub(super) struct Core<'p> {
    context: Context<'p>,
    pipeline: Pipeline<'p>,
    /// One for each of the pipeline's windows.
    ports: Vec<Port<'p>>,
    body: Machine<'p>,
    handovers: Vec<Handover>,
    barrier: Option<View>,
    has_steps: bool,
    is_done: bool,
}

/// What ties a window to the program.
struct Port<'p> {
    parameter: usize,
    rank: usize,
    site: SiteId,
    index_map: Option<Machine<'p>>,
}

impl<'p> Core<'p> {
    pub fn new(
        context: Context<'p>,
        steps: Option<Steps>,
        memory: &mut Memory,
    ) -> Result<Self, Stop> {
        let Context { program, core, .. } = context;
        let set_up = move || {
            memory.check(|checker| checker.switch_to(core));
            let mut core = Core {
                context,
                has_steps: steps.is_some(),
                is_done: steps.is_none(),
                pipeline: Pipeline::new(core, steps.unwrap_or_else(Steps::none), &program.sites),
                ports: Vec::new(),
                body: Machine::new(context, &program.body)?,
                handovers: Vec::new(),
                barrier: None,
            };
            core.bind_parameters(memory)?;
            core.allocate_exposed(memory).map(|()| core)
        };
        set_up().map_err(|fault: Fault| fault.at(&program.sites[program.call_site], Actor::Launch))
    }

    fn bind_parameters(&mut self, memory: &mut Memory) -> Result<(), Fault> {
        let (context @ Context { program, core, .. }, device) =
            (self.context, self.context.device());
        let mut scalars = Vec::<View>::new();
        for (number, parameter) in program.parameters.iter().enumerate() {
            let is_exposed = program.body.exposed.contains(&Ref(number));
            let view = match parameter {
                Parameter::Scalars { operand, buffer } => {
                    scalars.push(self.own_copy(*operand, buffer, memory)?);
                    scalars[scalars.len() - 1].clone()
                }
                Parameter::Semaphores { operand, buffer } => {
                    let new =
                        Handover::receive(context, (*operand, buffer), &self.handovers, memory)?;
                    let semaphores = new.semaphores.clone();
                    self.handovers.push(new);
                    semaphores
                }
                Parameter::Whole { operand, buffer } => {
                    let array = memory.operand(device, *operand, buffer, &buffer.shape);
                    memory.show(|probed| probed.add_operand(core, array.allocation, buffer));
                    array
                }
                Parameter::Scratch(buffer) => memory.allocate(core, buffer)?,
                Parameter::Block { operand, window, index_map } => {
                    let array =
                        memory.operand(device, *operand, &window.block, &window.array_shape);
                    self.pipeline.add_window(memory, window, array)?;
                    for buffer in self.pipeline.newest_buffers() {
                        memory.show(|probed| probed.set_spare(buffer.allocation, true));
                    }
                    if is_exposed {
                        self.pipeline.newest_buffers().for_each(|buffer| memory.expose(buffer));
                    }
                    if let Some(isolation) = memory.isolation.as_mut().filter(|_| window.fetches) {
                        self.pipeline.newest_buffers().for_each(|view| isolation.add_input(view));
                    }
                    let index_map = index_map.as_ref().map(|map| Machine::new(context, map));
                    let mut index_map = index_map.transpose()?;
                    if let Some(machine) = &mut index_map {
                        scalars.iter().enumerate().for_each(|(at, view)| machine.bind(at, view));
                    }
                    let (rank, site) = (window.array_shape.len(), window.site);
                    self.ports.push(Port { parameter: number, rank, site, index_map });
                    continue;
                }
            };
            if is_exposed {
                memory.expose(&view);
            }
            match (&mut memory.isolation, parameter) {
                (Some(isolation), Parameter::Scratch(_)) => isolation.add_scratch(&view),
                (Some(isolation), _) => isolation.add_input(&view),
                (None, _) => {}
            }
            self.body.bind(number, &view);
        }
        Ok(())
    }

    fn own_copy(
        &self,
        operand: Operand,
        buffer: &Buffer,
        memory: &mut Memory,
    ) -> Result<View, Fault> {
        let Context { program, core, .. } = self.context;
        let array = memory.operand(self.context.device(), operand, buffer, &buffer.shape);
        let copy = memory.allocate(core, buffer)?;
        let access = Access { proxy: Proxy::Generic, site: program.call_site };
        memory.copy(access, &array, &copy)?;
        memory.check(|checker| checker.define(&copy));
        Ok(copy)
    }

    /// A scope's buffers have fixed addresses on a chip, so a peer reaches them outside the scope too.
    fn allocate_exposed(&mut self, memory: &mut Memory) -> Result<(), Fault> {
        let (body, core) = (&self.context.program.body, self.context.core);
        for instruction in &body.code {
            if let Op::Allocate { result, buffer } = &instruction.op
                && body.exposed.contains(result)
            {
                let view = memory.allocate(core, buffer)?;
                memory.expose(&view);
                self.body.bind(result.0, &view);
            }
        }
        if let Some(reference) = body.barrier {
            let buffer = Buffer::semaphore("the barrier semaphore".to_owned());
            self.body.bind(reference.0, self.barrier.insert(memory.allocate(core, &buffer)?));
        }
        Ok(())
    }

    pub fn can_move(&self, memory: &Memory) -> bool {
        !self.is_done && self.body.wait().is_none_or(|wait| wait.is_over(memory))
    }

    /// Runs to the end of the core's steps, or to a wait. Another call tries that wait again.
    pub fn run(&mut self, memory: &mut Memory) -> Result<Progress, Stop> {
        memory.check(|checker| checker.switch_to(self.context.core));
        loop {
            self.context.poll()?;
            memory.show(|probed| probed.switch_to(self.context.core));
            if !self.body.is_suspended() {
                let ports = &mut self.ports;
                let index_map =
                    |memory: &mut Memory, at: usize, step: &[u64]| ports[at].index(memory, step);
                if !self.pipeline.advance(memory, index_map)? {
                    self.is_done = true;
                    return match self.body.matrix_units.leftover() {
                        Some((fault, site)) => Err(self.context.stop(fault, site, &[])),
                        None => Ok(Progress::Done),
                    };
                }
                for (port, block) in self.ports.iter().zip(self.pipeline.blocks()) {
                    self.body.bind(port.parameter, block);
                }
                if memory.probed.is_some() {
                    memory.enter_probed_step(&self.pipeline)?;
                }
            }
            match self.body.run(memory, self.pipeline.step())? {
                Progress::Done => self.context.options.progress.advance(1),
                suspended => return Ok(suspended),
            }
        }
    }

    /// Once all cores are done.
    pub fn hand_over_semaphores(&self, memory: &mut Memory) -> Result<(), Stop> {
        let program = self.context.program;
        let stop = |fault: Fault| fault.at(&program.sites[program.call_site], Actor::Launch);
        if let Some(barrier) = self.barrier.as_ref().filter(|_| program.may_leave_signals)
            && memory.count(barrier).map_err(stop)? != 0
        {
            return Err(stop(Fault::unsupported("signals left on a barrier semaphore")));
        }
        self.handovers.iter().try_for_each(|one| one.pass_on(self.context, memory).map_err(stop))
    }

    /// The finding for a core that is waiting when no core can move.
    pub fn deadlock(&self, memory: &Memory) -> Option<Stop> {
        let wait = self.body.wait()?;
        let help = match wait.until {
            Until::Bytes(_) => {
                "`start()` a copy of this size on this semaphore, on every path to the `wait()`"
            }
            _ => "signal the semaphore as much as is awaited, with `pl.semaphore_signal`",
        };
        let (what, count) = wait.describe(memory);
        let message = format!(
            "{what} never ends: the semaphore holds {count}, and nothing is left to signal it"
        );
        let mut fault = Fault::new(Kind::Deadlock, message)
            .in_buffer(memory.name(&wait.semaphore), None)
            .with_help(help);
        if let Some(checker) = &memory.checker {
            fault = checker.explain_deadlock(fault, |id| {
                memory.belongs_to(id, self.context.core) && !self.pipeline.owns_semaphore(id)
            });
        }
        Some(self.context.stop(fault, wait.site, self.pipeline.step()))
    }

    /// For a run that ends early.
    pub fn show_wait(&self, memory: &mut Memory) {
        if let Some(wait) = self.body.wait() {
            memory.show(|probed| probed.record_stuck(self.context.core, wait));
        }
    }

    /// What the core is doing, for a finding about another.
    pub fn describe(&self, memory: &Memory) -> Option<String> {
        if !self.context.takes_turns || !self.has_steps {
            return None;
        }
        Some(match self.body.wait() {
            Some(wait @ Wait { site, .. }) => {
                let (actor, (what, count)) =
                    (self.context.actor(self.pipeline.step()), wait.describe(memory));
                let site = &self.context.program.sites[*site];
                format!("{actor} is in {what} at {site}, and the semaphore holds {count}")
            }
            None if self.is_done => format!("{} has finished", self.context.actor(&[])),
            None => format!("{} is not waiting", self.context.actor(&[])),
        })
    }
}

impl Port<'_> {
    fn index(&mut self, memory: &mut Memory, step: &[u64]) -> Result<Index, Stop> {
        match &mut self.index_map {
            Some(machine) => machine.evaluate(memory, self.site, step),
            None => Ok(Index::from_elem(0, self.rank)),
        }
    }
}
