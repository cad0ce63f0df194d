//! The block pipeline of one core: it moves blocks between HBM and window buffers around each step.
//!
//! It knows no instructions. Its driver supplies the index maps as a closure, and runs the body
//! between calls of [`Pipeline::advance`].

use tilesim_isa::Sites;
use tilesim_isa::tpu::{Buffer, Indexing, Window};

use super::dma::{self, Transfer};
use super::grid::Steps;
use super::memory::{AllocationId, Memory};
use super::view::{Index, View};
use crate::{Fault, Kind, Stop};

pub(super) struct Pipeline<'p> {
    core: u32,
    sites: &'p Sites,
    steps: Steps,
    windows: Vec<Stream<'p>>,
    /// The step whose blocks are in place. It has no meaning before the first.
    step: Vec<u64>,
    next_step: Option<Vec<u64>>,
    started: bool,
    /// If this is set, each DMA is added to it as it starts.
    pub log: Option<Vec<Dma>>,
}

/// A DMA between a window's array and one of its buffers.
pub(crate) struct Dma {
    pub direction: Direction,
    pub window: usize,
    pub block: Vec<i64>,
    pub buffer: usize,
}

/// The DMA that a window started, if any: which way, and with which of its stages.
type Started = Result<Option<(Direction, usize)>, Fault>;

/// One window's buffers and what they hold.
struct Stream<'p> {
    window: &'p Window,
    array: View,
    stages: Vec<Stage>,
    /// Which of `stages` the body sees.
    active: usize,
    index: Option<Index>,
    /// The block of the following step, if there is one.
    next_index: Option<Index>,
    /// Whether the fetch of `next_index` has begun.
    prefetched: bool,
}

struct Stage {
    buffer: View,
    semaphore: View,
    /// The size of a DMA that was started and not yet awaited.
    in_flight: Option<i64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Fetch,
    WriteBack,
}

impl<'p> Pipeline<'p> {
    pub fn new(core: u32, steps: Steps, sites: &'p Sites) -> Self {
        let step = steps.first();
        let next_step = Some(step.clone());
        let windows = Vec::new();
        Pipeline { core, sites, steps, windows, step, next_step, started: false, log: None }
    }

    /// Allocates the buffers of a window onto `array`. Windows are numbered from 0 as they come.
    pub fn add_window(
        &mut self,
        memory: &mut Memory,
        window: &'p Window,
        array: View,
    ) -> Result<(), Fault> {
        let semaphore =
            Buffer::semaphore(format!("the pipeline's semaphore for {}", window.block.name));
        let mut stages = Vec::new();
        for _ in 0..=usize::from(window.double_buffered) {
            stages.push(Stage {
                buffer: memory.allocate(self.core, &window.block)?,
                semaphore: memory.allocate(self.core, &semaphore)?,
                in_flight: None,
            });
        }
        let (active, index, next_index) = (stages.len() - 1, None, None);
        let stream = Stream { window, array, stages, active, index, next_index, prefetched: false };
        self.windows.push(stream);
        Ok(())
    }

    pub fn step(&self) -> &[u64] {
        &self.step
    }

    pub fn owns_semaphore(&self, id: AllocationId) -> bool {
        let mut stages = self.windows.iter().flat_map(|stream| &stream.stages);
        stages.any(|stage| stage.semaphore.allocation == id)
    }

    /// All the buffers of the window that was added last.
    pub fn newest_buffers(&self) -> impl Iterator<Item = &View> {
        self.windows.last().into_iter().flat_map(|stream| &stream.stages).map(|stage| &stage.buffer)
    }

    /// Each window's buffer for the present step.
    pub fn blocks(&self) -> impl Iterator<Item = &View> {
        self.windows.iter().map(|stream| &stream.stages[stream.active].buffer)
    }

    /// For each window: its buffers, which of them the body sees, and the block in that one.
    pub fn slots(&self) -> impl Iterator<Item = (Vec<AllocationId>, usize, &[i64])> {
        self.windows.iter().map(|stream| {
            let buffers = stream.stages.iter().map(|stage| stage.buffer.allocation);
            (buffers.collect(), stream.active, stream.index.as_deref().unwrap_or_default())
        })
    }

    /// Ends the present step and readies the next, or returns false when all is written back.
    ///
    /// `index_map` gives a window's block index at a step. It is asked one step ahead.
    pub fn advance(
        &mut self,
        memory: &mut Memory,
        mut index_map: impl FnMut(&mut Memory, usize, &[u64]) -> Result<Index, Stop>,
    ) -> Result<bool, Stop> {
        if !std::mem::replace(&mut self.started, true) {
            memory.check(|checker| checker.enter_step(&self.step));
            self.look_ahead(memory, &mut index_map)?;
        }
        self.each_window(memory, Stream::leave)?;
        let Some(next_step) = &mut self.next_step else {
            self.each_window(memory, Stream::drain)?;
            return Ok(false);
        };
        self.step.clone_from(next_step);
        memory.check(|checker| checker.enter_step(&self.step));
        if !self.steps.advance(next_step) {
            self.next_step = None;
        }
        self.each_window(memory, Stream::enter)?;
        self.look_ahead(memory, &mut index_map)?;
        self.each_window(memory, Stream::prefetch)?;
        Ok(true)
    }

    fn look_ahead(
        &mut self,
        memory: &mut Memory,
        index_map: &mut impl FnMut(&mut Memory, usize, &[u64]) -> Result<Index, Stop>,
    ) -> Result<(), Stop> {
        for (number, stream) in self.windows.iter_mut().enumerate() {
            stream.next_index = None;
            if let Some(step) = &self.next_step {
                let index = index_map(memory, number, step)?;
                check_block(stream.window, &index).map_err(|fault| {
                    let actor = memory.topology.actor(self.core, step.clone());
                    fault.at(&self.sites[stream.window.site], actor)
                })?;
                stream.next_index = Some(index);
            }
        }
        Ok(())
    }

    fn each_window(
        &mut self,
        memory: &mut Memory,
        action: impl Fn(&mut Stream<'p>, &mut Memory, u32) -> Started,
    ) -> Result<(), Stop> {
        for (window, stream) in self.windows.iter_mut().enumerate() {
            let started = action(stream, memory, self.core).map_err(|fault| {
                let actor = memory.topology.actor(self.core, self.step.clone());
                fault.at(&self.sites[stream.window.site], actor)
            })?;
            memory.verdict()?;
            if let (Some(log), Some((direction, buffer))) = (&mut self.log, started) {
                let block = stream.block(direction).into_iter().flatten().copied().collect();
                log.push(Dma { direction, window, block, buffer });
            }
        }
        Ok(())
    }
}

impl Stream<'_> {
    fn moves(&self) -> bool {
        self.index != self.next_index
    }

    fn following(&self) -> usize {
        (self.active + 1) % self.stages.len()
    }

    /// A fetch is of the next block, and a write-back of the present one.
    fn block(&self, direction: Direction) -> Option<&Index> {
        match direction {
            Direction::Fetch => self.next_index.as_ref(),
            Direction::WriteBack => self.index.as_ref(),
        }
    }

    fn leave(&mut self, memory: &mut Memory, core: u32) -> Started {
        if self.window.writes_back && self.moves() {
            if let Some(index) = &self.index {
                memory.check(|checker| checker.leave_output_block(&self.array, index));
            }
            return self.transfer(memory, core, Direction::WriteBack);
        }
        Ok(None)
    }

    fn enter(&mut self, memory: &mut Memory, core: u32) -> Started {
        if !self.moves() {
            return Ok(None);
        }
        let (stage, mut started) = (self.following(), None);
        if !self.window.fetches {
            if let Some(index) = &self.next_index {
                if let Some(isolation) = &memory.isolation {
                    isolation.outputs().claim(self.array.allocation, index)?;
                }
                memory.check(|checker| {
                    checker.enter_output_block(self.window.site, &self.array, index)
                });
            }
            self.stages[stage].wait(memory)?;
            memory.poison(&self.stages[stage].buffer);
        } else if !std::mem::take(&mut self.prefetched) {
            started = self.transfer(memory, core, Direction::Fetch)?;
        }
        self.active = stage;
        self.index.clone_from(&self.next_index);
        self.stages[stage].wait(memory)?;
        Ok(started)
    }

    fn prefetch(&mut self, memory: &mut Memory, core: u32) -> Started {
        let Window { fetches, double_buffered, .. } = *self.window;
        if fetches && double_buffered && self.moves() {
            self.prefetched = true;
            return self.transfer(memory, core, Direction::Fetch);
        }
        Ok(None)
    }

    fn drain(&mut self, memory: &mut Memory, _core: u32) -> Started {
        self.stages.iter_mut().try_for_each(|stage| stage.wait(memory))?;
        Ok(None)
    }

    /// Starts to fetch the next block or to write back the present one, if there is such a block.
    fn transfer(&mut self, memory: &mut Memory, core: u32, direction: Direction) -> Started {
        let Some(index) = &self.block(direction).cloned() else { return Ok(None) };
        let number = if direction == Direction::Fetch { self.following() } else { self.active };
        let stage = &mut self.stages[number];
        stage.wait(memory)?;
        let overlap = || overlap(self.window, index);
        let in_array = self.array.slice(overlap().map(|(start, _, size)| (start, size, 1)));
        let in_buffer = stage.buffer.slice(overlap().map(|(_, start, size)| (start, size, 1)));
        if direction == Direction::Fetch && in_buffer.elements() < stage.buffer.elements() {
            memory.poison(&stage.buffer);
        }
        let (source, target) = match direction {
            Direction::Fetch => (&in_array, &in_buffer),
            Direction::WriteBack => (&in_buffer, &in_array),
        };
        let transfer = Transfer {
            site: self.window.site,
            by_pipeline: true,
            source,
            target,
            semaphore: &stage.semaphore,
            send_semaphore: None,
            amount: *stage.in_flight.insert(dma::size(target)),
            peer: None,
        };
        dma::start(memory, core, transfer)?;
        Ok(Some((direction, number)))
    }
}

impl Stage {
    /// Never blocks: nothing else takes from a stage's semaphore.
    fn wait(&mut self, memory: &mut Memory) -> Result<(), Fault> {
        let Some(bytes) = self.in_flight.take() else { return Ok(()) };
        dma::try_wait(memory, &self.semaphore, bytes).map(drop)
    }
}

/// For each dimension: where the block starts, its size, and the array's.
fn placement(window: &Window, index: &[i64]) -> impl Iterator<Item = (i64, i64, i64)> {
    index.iter().enumerate().map(|(axis, &index)| {
        let size = window.block.shape[axis] as i64;
        let start = match &window.indexing {
            Indexing::Blocked => index.saturating_mul(size),
            Indexing::Element(padding) => index - padding[axis].0 as i64,
        };
        (start, size, window.array_shape[axis] as i64)
    })
}

/// For each dimension: where the part of the block inside the array starts in each, and its size.
fn overlap(window: &Window, index: &[i64]) -> impl Iterator<Item = (i64, i64, i64)> {
    placement(window, index).map(|(start, size, extent)| {
        let first = start.max(0);
        (first, first - start, ((start + size).min(extent) - first).max(0))
    })
}

/// A block may hang over the array's end, but it must start inside the array or its padding.
fn check_block(window: &Window, index: &[i64]) -> Result<(), Fault> {
    let Window { block: Buffer { name, shape, .. }, array_shape, .. } = window;
    if index.len() != shape.len() {
        let message =
            format!("the index map of `{name}` gives {index:?} for an array of {array_shape:?}");
        return Err(Fault::new(Kind::OutOfBounds, message).in_buffer(name, None));
    }
    let (unit, padding) = match &window.indexing {
        Indexing::Blocked => ("block", &[][..]),
        Indexing::Element(padding) => ("element", &padding[..]),
    };
    let starts_inside = placement(window, index).enumerate().all(|(axis, (start, _, extent))| {
        let after = padding.get(axis).map_or(0, |padding| padding.1 as i64);
        index[axis] == 0 || (index[axis] > 0 && start < extent + after)
    });
    if starts_inside {
        return Ok(());
    }
    let message = format!(
        "the index map of `{name}` gives the {unit} index {index:?}, which puts a block of \
         {shape:?} outside the array of {array_shape:?}"
    );
    let start = placement(window, index).map(|(start, ..)| start).collect();
    let help = "clamp the index with `jnp.clip`: a block is moved even if the kernel never uses it";
    Err(Fault::new(Kind::OutOfBounds, message).in_buffer(name, Some(start)).with_help(help))
}

#[cfg(test)]
mod tests;
