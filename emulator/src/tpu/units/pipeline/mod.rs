//! The block pipeline of one core: it moves blocks between HBM and window buffers around each step.
//!
//! It knows no instructions. Its driver supplies the index maps as a closure, and runs the body
//! between calls of [`Pipeline::advance`].

use tilesim_isa::Sites;
use tilesim_isa::tpu::{Buffer, Indexing, Window};

use super::{Bus, dma};
use crate::tpu::events::{BlockMove, Direction, Event, Observer, Safepoint, Staged, Transfer};
use crate::tpu::grid::Steps;
use crate::tpu::memory::{AllocationId, Index, View};
use crate::{Fault, Kind, Stop};

pub(in crate::tpu) struct Pipeline<'p> {
    core: u32,
    sites: &'p Sites,
    steps: Steps,
    windows: Vec<Stream<'p>>,
    /// The step whose blocks are in place. It has no meaning before the first.
    step: Vec<u64>,
    next_step: Option<Vec<u64>>,
    started: bool,
}

/// One window's buffers and what they hold.
struct Stream<'p> {
    number: usize,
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

impl<'p> Pipeline<'p> {
    pub fn new(core: u32, steps: Steps, sites: &'p Sites) -> Self {
        let step = steps.first();
        let next_step = Some(step.clone());
        let windows = Vec::new();
        Pipeline { core, sites, steps, windows, step, next_step, started: false }
    }

    /// Allocates the buffers of a window onto `array`. Windows are numbered from 0 as they come.
    pub fn add_window(
        &mut self,
        bus: &mut Bus<impl Observer>,
        window: &'p Window,
        array: View,
    ) -> Result<(), Fault> {
        let semaphore =
            Buffer::semaphore(format!("the pipeline's semaphore for {}", window.block.name));
        let mut stages = Vec::new();
        for _ in 0..=usize::from(window.double_buffered) {
            stages.push(Stage {
                buffer: bus.allocate(self.core, &window.block)?,
                semaphore: bus.allocate(self.core, &semaphore)?,
                in_flight: None,
            });
        }
        let (active, index, next_index) = (stages.len() - 1, None, None);
        let stream = Stream {
            number: self.windows.len(),
            window,
            array,
            stages,
            active,
            index,
            next_index,
            prefetched: false,
        };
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

    fn staged(&self) -> Vec<Staged<'_>> {
        let staged = self.windows.iter().map(|stream| Staged {
            buffers: stream.stages.iter().map(|stage| stage.buffer.allocation).collect(),
            active: stream.active,
            block: stream.index.as_deref().unwrap_or_default(),
        });
        staged.collect()
    }

    /// Ends the present step and readies the next, or returns false when all is written back.
    ///
    /// `index_map` gives a window's block index at a step. It is asked one step ahead.
    pub fn advance<'a, O: Observer>(
        &mut self,
        bus: &mut Bus<'a, O>,
        mut index_map: impl FnMut(&mut Bus<'a, O>, usize, &[u64]) -> Result<Index, Stop>,
    ) -> Result<bool, Stop> {
        if !std::mem::replace(&mut self.started, true) {
            bus.emit(Event::StepEntered(&self.step));
            self.look_ahead(bus, &mut index_map)?;
        }
        self.each_window(bus, Stream::leave)?;
        let Some(next_step) = &mut self.next_step else {
            self.each_window(bus, Stream::drain)?;
            return Ok(false);
        };
        self.step.clone_from(next_step);
        bus.emit(Event::StepEntered(&self.step));
        if !self.steps.advance(next_step) {
            self.next_step = None;
        }
        self.each_window(bus, Stream::enter)?;
        self.look_ahead(bus, &mut index_map)?;
        self.each_window(bus, Stream::prefetch)?;
        bus.safepoint(Safepoint::Step { step: &self.step, windows: &|| self.staged() })?;
        Ok(true)
    }

    fn look_ahead<'a, O: Observer>(
        &mut self,
        bus: &mut Bus<'a, O>,
        index_map: &mut impl FnMut(&mut Bus<'a, O>, usize, &[u64]) -> Result<Index, Stop>,
    ) -> Result<(), Stop> {
        for (number, stream) in self.windows.iter_mut().enumerate() {
            stream.next_index = None;
            if let Some(step) = &self.next_step {
                let index = index_map(bus, number, step)?;
                check_block(stream.window, &index).map_err(|fault| {
                    let actor = bus.memory.topology.actor(self.core, step.clone());
                    fault.at(&self.sites[stream.window.site], actor)
                })?;
                stream.next_index = Some(index);
            }
        }
        Ok(())
    }

    fn each_window<'a, O: Observer>(
        &mut self,
        bus: &mut Bus<'a, O>,
        action: impl Fn(&mut Stream<'p>, &mut Bus<'a, O>) -> Result<(), Fault>,
    ) -> Result<(), Stop> {
        for stream in &mut self.windows {
            action(stream, bus).map_err(|fault| {
                let actor = bus.memory.topology.actor(self.core, self.step.clone());
                fault.at(&self.sites[stream.window.site], actor)
            })?;
            bus.safepoint(Safepoint::Window(stream.window.site))?;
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

    fn leave(&mut self, bus: &mut Bus<impl Observer>) -> Result<(), Fault> {
        if self.window.writes_back && self.moves() {
            if let Some(index) = &self.index {
                bus.emit(Event::OutputBlockLeft { array: &self.array, index });
            }
            return self.transfer(bus, Direction::WriteBack);
        }
        Ok(())
    }

    fn enter(&mut self, bus: &mut Bus<impl Observer>) -> Result<(), Fault> {
        if !self.moves() {
            return Ok(());
        }
        let stage = self.following();
        if !self.window.fetches {
            if let Some(index) = &self.next_index {
                bus.emit(Event::OutputBlockEntered {
                    site: self.window.site,
                    array: &self.array,
                    index,
                });
            }
            self.stages[stage].wait(bus)?;
            bus.poison(&self.stages[stage].buffer);
        } else if !std::mem::take(&mut self.prefetched) {
            self.transfer(bus, Direction::Fetch)?;
        }
        self.active = stage;
        self.index.clone_from(&self.next_index);
        self.stages[stage].wait(bus)
    }

    fn prefetch(&mut self, bus: &mut Bus<impl Observer>) -> Result<(), Fault> {
        let Window { fetches, double_buffered, .. } = *self.window;
        if fetches && double_buffered && self.moves() {
            self.prefetched = true;
            return self.transfer(bus, Direction::Fetch);
        }
        Ok(())
    }

    fn drain(&mut self, bus: &mut Bus<impl Observer>) -> Result<(), Fault> {
        self.stages.iter_mut().try_for_each(|stage| stage.wait(bus))
    }

    /// Starts to fetch the next block or to write back the present one, if there is such a block.
    fn transfer(
        &mut self,
        bus: &mut Bus<impl Observer>,
        direction: Direction,
    ) -> Result<(), Fault> {
        let (index, buffer) = match direction {
            Direction::Fetch => (&self.next_index, self.following()),
            Direction::WriteBack => (&self.index, self.active),
        };
        let Some(index) = index else { return Ok(()) };
        let stage = &mut self.stages[buffer];
        stage.wait(bus)?;
        let overlap = || overlap(self.window, index);
        let in_array = self.array.slice(overlap().map(|(start, _, size)| (start, size, 1)));
        let in_buffer = stage.buffer.slice(overlap().map(|(_, start, size)| (start, size, 1)));
        if direction == Direction::Fetch && in_buffer.elements() < stage.buffer.elements() {
            bus.poison(&stage.buffer);
        }
        let (source, target) = match direction {
            Direction::Fetch => (&in_array, &in_buffer),
            Direction::WriteBack => (&in_buffer, &in_array),
        };
        let transfer = Transfer {
            rows: None,
            site: self.window.site,
            source,
            target,
            semaphore: &stage.semaphore,
            send_semaphore: None,
            amount: *stage.in_flight.insert(dma::size(target)),
            peer: None,
            pipeline: Some(BlockMove { direction, window: self.number, block: index, buffer }),
        };
        dma::start(bus, transfer)
    }
}

impl Stage {
    /// Never blocks: nothing else takes from a stage's semaphore.
    fn wait(&mut self, bus: &mut Bus<impl Observer>) -> Result<(), Fault> {
        let Some(bytes) = self.in_flight.take() else { return Ok(()) };
        dma::try_wait(bus, None, &self.semaphore, bytes).map(drop)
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
