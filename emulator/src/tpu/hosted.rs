//! Drives one core's block pipeline with the host's closures in place of a program.

use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{GridAxis, Operand, Window};
use tilesim_isa::{SiteId, Sites};

pub use super::events::Direction;
use super::events::{BlockMove, Event, Observer, Transfer};
use super::grid::Grid;
use super::memory::Memory;
use super::topology::Topology;
use super::units::Bus;
use super::units::pipeline::Pipeline;
use crate::{Actor, Buffers, Fault, Stop};

/// A DMA between a window's array and one of its buffers.
pub struct Dma {
    pub direction: Direction,
    pub window: usize,
    pub block: Vec<i64>,
    pub buffer: usize,
}

impl Observer for Vec<Dma> {
    fn observe(&mut self, event: Event, _: &Memory) {
        if let Event::DmaStarted(&Transfer { pipeline: Some(moved), .. }) = event {
            let BlockMove { direction, window, block, buffer } = moved;
            self.push(Dma { direction, window, block: block.to_vec(), buffer });
        }
    }
}

/// What the pipeline turns to, between its DMAs.
pub trait Host {
    type Error: From<Stop>;

    fn block_index(&self, window: usize, step: &[u64]) -> Vec<i64>;

    fn started(&mut self, dma: Dma);

    /// Gets the elements in each window's buffer. Those of windows that write back are stored.
    fn body(&mut self, step: &[u64], blocks: &mut [Vec<u32>]) -> Result<(), Self::Error>;
}

pub fn run<H: Host>(
    chip: &Tpu,
    grid: &[u64],
    windows: &[(Operand, Window)],
    buffers: Buffers,
    host: &mut H,
) -> Result<(), H::Error> {
    let axes: Vec<_> =
        grid.iter().map(|&size| GridAxis { size: Some(size), parallel: false }).collect();
    let sites = Sites::default();
    let mut bus = Bus::new(Memory::new(chip, Topology::ONE_CORE, buffers, &[]), Vec::new());
    let stop = |fault: Fault| fault.at(&sites[SiteId::UNKNOWN], Actor::Launch);
    let Some(steps) = Grid::new(&axes, &[]).share(0, 1) else { return Ok(()) };
    let mut pipeline = Pipeline::new(0, steps, &sites);
    for (operand, window) in windows {
        let array = bus.memory.operand(0, *operand, &window.block, &window.array_shape);
        pipeline.add_window(&mut bus, window, array).map_err(stop)?;
    }
    let mut blocks: Vec<_> =
        pipeline.blocks().map(|view| vec![0; view.elements() as usize]).collect();
    loop {
        let has_step = pipeline
            .advance(&mut bus, |_, window, step| Ok(host.block_index(window, step).into()))?;
        bus.observer.drain(..).for_each(|dma| host.started(dma));
        if !has_step {
            return Ok(());
        }
        for (view, block) in pipeline.blocks().zip(&mut blocks) {
            bus.memory.read(view, block).map_err(stop)?;
        }
        host.body(pipeline.step(), &mut blocks)?;
        for ((view, block), (_, window)) in pipeline.blocks().zip(&blocks).zip(windows) {
            if window.writes_back {
                bus.memory.write(view, block, None).map_err(stop)?;
            }
        }
    }
}
