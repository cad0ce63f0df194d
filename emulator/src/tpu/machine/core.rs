//! One TensorCore: its own buffers, its pipeline, and the body at the present step.

use std::collections::BTreeMap;

use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Buffer, Op, Operand, Parameter, Ref, Subcores};

use super::Context;
use super::handover::Handover;
use super::interpreter::{Interpreter, Progress};
use super::wait::{Until, Wait};
use crate::handover::Semaphore;
use crate::tpu::events::{Event, Observer};
use crate::tpu::grid::Steps;
use crate::tpu::memory::{Index, Memory, View};
use crate::tpu::units::Bus;
use crate::tpu::units::pipeline::Pipeline;
use crate::{Actor, Fault, Kind, Stop};

pub(super) struct Core<'p> {
    context: Context<'p>,
    pipeline: Pipeline<'p>,
    /// One for each of the pipeline's windows.
    ports: Vec<Port<'p>>,
    body: Interpreter<'p>,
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
    index_map: Option<Interpreter<'p>>,
}

impl<'p> Core<'p> {
    pub fn new(
        context: Context<'p>,
        steps: Option<Steps>,
        bus: &mut Bus<impl Observer>,
    ) -> Result<Self, Stop> {
        let Context { program, core, .. } = context;
        let set_up = move || {
            bus.emit(Event::Scheduled { core });
            let mut core = Core {
                context,
                has_steps: steps.is_some(),
                is_done: steps.is_none(),
                pipeline: Pipeline::new(core, steps.unwrap_or_else(Steps::none), &program.sites),
                ports: Vec::new(),
                body: Interpreter::new(context, 0, &program.body)?,
                handovers: Vec::new(),
                barrier: None,
            };
            core.bind_parameters(bus)?;
            core.allocate_exposed(bus).map(|()| core)
        };
        set_up().map_err(|fault: Fault| fault.at(&program.sites[program.call_site], Actor::Launch))
    }

    fn bind_parameters(&mut self, bus: &mut Bus<impl Observer>) -> Result<(), Fault> {
        let (context @ Context { program, core, .. }, device) =
            (self.context, self.context.device());
        let mut scalars = Vec::<View>::new();
        for (number, parameter) in program.parameters.iter().enumerate() {
            let announce = |bus: &mut Bus<_>, view: &View| {
                if program.body.exposed.contains(&Ref(number)) {
                    bus.expose(view);
                }
                bus.emit(Event::Bound { parameter, view });
            };
            let view = match parameter {
                Parameter::Scalars { operand, buffer } => {
                    scalars.push(self.own_copy(*operand, buffer, bus)?);
                    scalars[scalars.len() - 1].clone()
                }
                Parameter::Semaphores { operand, buffer } => {
                    let new = Handover::receive(context, (*operand, buffer), &self.handovers, bus)?;
                    let semaphores = new.semaphores.clone();
                    self.handovers.push(new);
                    semaphores
                }
                Parameter::Whole { operand, buffer } => {
                    bus.memory.operand(device, *operand, buffer, &buffer.shape)
                }
                Parameter::Scratch(buffer) => bus.allocate(core, buffer)?,
                Parameter::Block { operand, window, index_map } => {
                    let array =
                        bus.memory.operand(device, *operand, &window.block, &window.array_shape);
                    self.pipeline.add_window(bus, window, array)?;
                    self.pipeline.newest_buffers().for_each(|view| announce(bus, view));
                    let index_map = index_map
                        .as_ref()
                        .map(|map| Interpreter::new(context, 1 + self.ports.len(), map));
                    let mut index_map = index_map.transpose()?;
                    if let Some(map) = &mut index_map {
                        scalars.iter().enumerate().for_each(|(at, view)| map.bind(at, view));
                    }
                    let (rank, site) = (window.array_shape.len(), window.site);
                    self.ports.push(Port { parameter: number, rank, site, index_map });
                    continue;
                }
            };
            announce(bus, &view);
            self.body.bind(number, &view);
        }
        Ok(())
    }

    fn own_copy(
        &self,
        operand: Operand,
        buffer: &Buffer,
        bus: &mut Bus<impl Observer>,
    ) -> Result<View, Fault> {
        let array = bus.memory.operand(self.context.device(), operand, buffer, &buffer.shape);
        let copy = bus.allocate(self.context.core, buffer)?;
        bus.memory.copy(&array, &copy).map(|()| copy)
    }

    /// A scope's buffers have fixed addresses on a chip, so a peer reaches them outside the scope too.
    fn allocate_exposed(&mut self, bus: &mut Bus<impl Observer>) -> Result<(), Fault> {
        let (body, core) = (&self.context.program.body, self.context.core);
        for instruction in &body.code {
            if let Op::Allocate { result, buffer } = &instruction.op
                && body.exposed.contains(result)
            {
                let view = bus.allocate(core, buffer)?;
                bus.expose(&view);
                self.body.bind(result.0, &view);
            }
        }
        if let Some(reference) = body.barrier {
            let buffer = Buffer::semaphore("the barrier semaphore".to_owned());
            self.body.bind(reference.0, self.barrier.insert(bus.allocate(core, &buffer)?));
        }
        Ok(())
    }

    pub fn can_move(&self, memory: &Memory) -> bool {
        !self.is_done && self.body.wait().is_none_or(|wait| wait.is_over(memory))
    }

    /// Runs to the end of the core's steps, or to a wait. Another call tries that wait again.
    pub fn run(&mut self, bus: &mut Bus<impl Observer>) -> Result<Progress, Stop> {
        bus.emit(Event::Scheduled { core: self.context.core });
        loop {
            self.context.poll()?;
            if !self.body.is_suspended() {
                let ports = &mut self.ports;
                let index_map =
                    |bus: &mut Bus<_>, at: usize, step: &[u64]| ports[at].index(bus, step);
                if !self.pipeline.advance(bus, index_map)? {
                    self.is_done = true;
                    return match self.body.matrix_units.leftover() {
                        Some((fault, site)) => Err(self.context.stop(fault, site, &[])),
                        None => Ok(Progress::Done),
                    };
                }
                for (port, block) in self.ports.iter().zip(self.pipeline.blocks()) {
                    self.body.bind(port.parameter, block);
                }
            }
            match self.body.run(bus, self.pipeline.step())? {
                Progress::Done => self.context.options.progress.advance(1),
                suspended => return Ok(suspended),
            }
        }
    }

    /// Once all cores are done.
    pub fn hand_over_semaphores(
        &self,
        bus: &mut Bus<impl Observer>,
        left: &mut BTreeMap<Semaphore, i64>,
    ) -> Result<(), Stop> {
        let program = self.context.program;
        let stop = |fault: Fault| fault.at(&program.sites[program.call_site], Actor::Launch);
        if let Some(barrier) = self.barrier.as_ref().filter(|_| program.may_leave_signals)
            && bus.memory.count(barrier).map_err(stop)? != 0
        {
            return Err(stop(Fault::unsupported("signals left on a barrier semaphore")));
        }
        self.handovers.iter().try_for_each(|one| one.pass_on(self.context, bus, left).map_err(stop))
    }

    /// The finding for a core that is waiting when no core can move.
    pub fn deadlock(&self, bus: &Bus<impl Observer>) -> Option<Stop> {
        let (wait, memory) = (self.body.wait()?, &bus.memory);
        let help = match wait.until {
            Until::Bytes(_) => {
                "`start()` a copy of this size on this semaphore, on every path to the `wait()`"
            }
            _ if memory.name(&wait.semaphore) == Subcores::BARRIER => {
                "every vector subcore of a SparseCore must reach the barrier as often as the others"
            }
            _ => "signal the semaphore as much as is awaited, with `pl.semaphore_signal`",
        };
        let (what, count) = wait.describe(memory);
        let message = format!(
            "{what} never ends: the semaphore holds {count}, and nothing is left to signal it"
        );
        let fault = Fault::new(Kind::Deadlock, message)
            .in_buffer(memory.name(&wait.semaphore), None)
            .with_help(help);
        let fault = bus.observer.explain_deadlock(fault, |id| {
            memory.belongs_to(id, self.context.core) && !self.pipeline.owns_semaphore(id)
        });
        Some(self.context.stop(fault, wait.site, self.pipeline.step()))
    }

    /// For a run that ends early.
    pub fn show_wait(&self, bus: &mut Bus<impl Observer>) {
        if let Some(&Wait { site, ref semaphore, .. }) = self.body.wait() {
            bus.emit(Event::Stuck { core: self.context.core, site, semaphore });
        }
    }

    /// The core and what it is doing, for a finding about another.
    pub fn describe(&self, memory: &Memory) -> Option<(Actor, String)> {
        if !self.context.takes_turns || !self.has_steps {
            return None;
        }
        Some(match self.body.wait() {
            Some(wait @ Wait { site, .. }) => {
                let (what, count) = wait.describe(memory);
                let site = &self.context.program.sites[*site];
                let state = format!("is in {what} at {site}, and the semaphore holds {count}");
                (self.context.actor(self.pipeline.step()), state)
            }
            None if self.is_done => (self.context.actor(&[]), "has finished".into()),
            None => (self.context.actor(&[]), "is not waiting".into()),
        })
    }
}

impl Port<'_> {
    fn index(&mut self, bus: &mut Bus<impl Observer>, step: &[u64]) -> Result<Index, Stop> {
        match &mut self.index_map {
            Some(map) => map.evaluate(bus, self.site, step),
            None => Ok(Index::from_elem(0, self.rank)),
        }
    }
}
