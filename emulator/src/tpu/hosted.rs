//! Drives one core's block pipeline with the host's closures in place of a program.

use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{GridAxis, Operand, Window};
use tilesim_isa::{SiteId, Sites};

use super::grid::Grid;
use super::memory::Memory;
use super::pipeline::Pipeline;
pub(crate) use super::pipeline::{Direction, Dma};
use super::topology::Topology;
use crate::{Access, Actor, Buffers, Fault, Proxy, Stop};

/// What the pipeline turns to, between its DMAs.
pub(crate) trait Host {
    type Error: From<Stop>;

    fn block_index(&self, window: usize, step: &[u64]) -> Vec<i64>;

    fn started(&mut self, dma: Dma);

    /// Gets the elements in each window's buffer. Those of windows that write back are stored.
    fn body(&mut self, step: &[u64], blocks: &mut [Vec<u32>]) -> Result<(), Self::Error>;
}

pub(crate) fn run<H: Host>(
    chip: &Tpu,
    grid: &[u64],
    windows: &[(Operand, Window)],
    buffers: Buffers,
    host: &mut H,
) -> Result<(), H::Error> {
    let axes: Vec<_> =
        grid.iter().map(|&size| GridAxis { size: Some(size), parallel: false }).collect();
    let (sites, mut memory) =
        (Sites::default(), Memory::new(chip, Topology::ONE_CORE, buffers, &[]));
    let stop = |fault: Fault| fault.at(&sites[SiteId::UNKNOWN], Actor::Launch);
    let Some(steps) = Grid::new(&axes, &[]).share(0, 1) else { return Ok(()) };
    let mut pipeline = Pipeline::new(0, steps, &sites);
    pipeline.log = Some(Vec::new());
    for (operand, window) in windows {
        let array = memory.operand(0, *operand, &window.block, &window.array_shape);
        pipeline.add_window(&mut memory, window, array).map_err(stop)?;
    }
    let access = Access { proxy: Proxy::Generic, site: SiteId::UNKNOWN };
    let mut blocks: Vec<_> =
        pipeline.blocks().map(|view| vec![0; view.elements() as usize]).collect();
    loop {
        let has_step = pipeline
            .advance(&mut memory, |_, window, step| Ok(host.block_index(window, step).into()))?;
        pipeline.log.iter_mut().flat_map(|log| log.drain(..)).for_each(|dma| host.started(dma));
        if !has_step {
            return Ok(());
        }
        for (view, block) in pipeline.blocks().zip(&mut blocks) {
            memory.read(access, view, block).map_err(stop)?;
        }
        host.body(pipeline.step(), &mut blocks)?;
        for ((view, block), (_, window)) in pipeline.blocks().zip(&blocks).zip(windows) {
            if window.writes_back {
                memory.write(access, view, block, None).map_err(stop)?;
            }
        }
    }
}
