//! One TensorCore: its own buffers, its pipeline, and the body at the present step.

use tilesim_isa::SiteId;
use tilesim_isa::tpu::Parameter;

use super::Context;
use super::grid::Steps;
use super::machine::{Machine, Progress, Wait};
use super::memory::Memory;
use super::pipeline::Pipeline;
use super::view::{Index, View};
use crate::{Access, Actor, Fault, Kind, Proxy, Stop};

pub(super) struct Core<'p> {
    context: Context<'p>,
    pipeline: Pipeline<'p>,
    /// One for each of the pipeline's windows.
    ports: Vec<Port<'p>>,
    body: Machine<'p>,
}

/// What ties a window to the program.
struct Port<'p> {
    parameter: usize,
    rank: usize,
    site: SiteId,
    index_map: Option<Machine<'p>>,
}

impl<'p> Core<'p> {
    pub fn new(context: Context<'p>, steps: Steps, memory: &mut Memory) -> Result<Self, Stop> {
        let site = &context.program.sites[context.program.call_site];
        Self::set_up(context, steps, memory).map_err(|fault| fault.at(site, Actor::Launch))
    }

    fn set_up(context: Context<'p>, steps: Steps, memory: &mut Memory) -> Result<Self, Fault> {
        let Context { program, core, .. } = context;
        let mut pipeline = Pipeline::new(core, steps, &program.sites);
        let mut body = Machine::new(context, &program.body)?;
        let (mut ports, mut scalars) = (Vec::new(), Vec::<View>::new());
        for (number, parameter) in program.parameters.iter().enumerate() {
            match parameter {
                Parameter::Scalars { operand, buffer } => {
                    let array = memory.operand(*operand, buffer, &buffer.shape);
                    let copy = memory.allocate(core, buffer)?;
                    let access =
                        Access { actor: core, proxy: Proxy::Generic, site: program.call_site };
                    memory.copy(access, &array, &copy)?;
                    memory.check(|checker| checker.define(&copy));
                    body.bind(number, &copy);
                    scalars.push(copy);
                }
                Parameter::Whole { operand, buffer } => {
                    body.bind(number, &memory.operand(*operand, buffer, &buffer.shape));
                }
                Parameter::Scratch(buffer) => body.bind(number, &memory.allocate(core, buffer)?),
                Parameter::Block { operand, window, index_map } => {
                    let array = memory.operand(*operand, &window.block, &window.array_shape);
                    pipeline.add_window(memory, window, array)?;
                    let index_map = index_map.as_ref().map(|map| Machine::new(context, map));
                    let mut index_map = index_map.transpose()?;
                    if let Some(machine) = &mut index_map {
                        scalars.iter().enumerate().for_each(|(at, view)| machine.bind(at, view));
                    }
                    ports.push(Port {
                        parameter: number,
                        rank: window.array_shape.len(),
                        site: window.site,
                        index_map,
                    });
                }
            }
        }
        Ok(Core { context, pipeline, ports, body })
    }

    /// Runs to the end of the core's steps, or to a wait. Another call tries that wait again.
    pub fn run(&mut self, memory: &mut Memory) -> Result<Progress, Stop> {
        loop {
            self.context.interrupt.poll()?;
            if !self.body.is_suspended() {
                let ports = &mut self.ports;
                if !self
                    .pipeline
                    .advance(memory, |memory, at, step| ports[at].index(memory, step))?
                {
                    return Ok(Progress::Done);
                }
                for (port, block) in self.ports.iter().zip(self.pipeline.blocks()) {
                    self.body.bind(port.parameter, block);
                }
            }
            if let blocked @ Progress::Blocked(_) = self.body.run(memory, self.pipeline.step())? {
                return Ok(blocked);
            }
        }
    }

    pub fn deadlock(&self, wait: &Wait, memory: &Memory) -> Stop {
        let Wait { semaphore, count, needed, counts_bytes, site } = wait;
        let (name, region) = (memory.name(semaphore), semaphore.region());
        let unit = if *counts_bytes { " bytes" } else { "" };
        let message = format!(
            "a wait for {needed}{unit} on `{name}{region}` never ends: \
             the semaphore holds {count}, and nothing is left to signal it"
        );
        let help = match counts_bytes {
            true => {
                "`start()` a copy of this size on this semaphore, on every path to the `wait()`"
            }
            false => "signal the semaphore as much as is awaited, with `pl.semaphore_signal`",
        };
        let mut fault = Fault::new(Kind::Deadlock, message).in_buffer(name, None).with_help(help);
        if let Some(checker) = &memory.checker {
            fault = checker.explain_deadlock(fault, |id| !self.pipeline.owns_semaphore(id));
        }
        self.context.stop(fault, *site, self.pipeline.step())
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
