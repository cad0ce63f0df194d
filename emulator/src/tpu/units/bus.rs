//! Ties the memories to their observer.

use tilesim_isa::SiteId;
use tilesim_isa::tpu::Buffer;

use super::delays::Delays;
use crate::tpu::events::{Event, Observer, Safepoint};
use crate::tpu::memory::{Memory, View};
use crate::{Fault, Stop};

pub(in crate::tpu) struct Bus<'a, O> {
    pub memory: Memory<'a>,
    pub observer: O,
    pub delays: Delays,
    /// What the cores have printed.
    pub printed: String,
}

impl<'a, O: Observer> Bus<'a, O> {
    pub fn new(memory: Memory<'a>, observer: O) -> Self {
        Bus { memory, observer, delays: Delays::default(), printed: String::new() }
    }

    #[inline(always)]
    pub fn emit(&mut self, event: Event) {
        self.observer.observe(event, &self.memory);
    }

    #[inline(always)]
    pub fn safepoint(&mut self, point: Safepoint) -> Result<(), Stop> {
        self.observer.safepoint(point, &self.memory)
    }

    /// For the whole run. Every core must allocate the same buffers in the same order.
    pub fn allocate(&mut self, core: u32, buffer: &Buffer) -> Result<View, Fault> {
        let shared = self.memory.shared_with(core, buffer);
        let view = shared.map_or_else(|| self.allocate_scoped(core, buffer), Ok)?;
        self.memory.make_lasting(core, &view);
        Ok(view)
    }

    pub fn allocate_scoped(&mut self, core: u32, buffer: &Buffer) -> Result<View, Fault> {
        self.memory
            .allocate(core, buffer)
            .inspect(|view| self.emit(Event::Allocated { view, buffer }))
    }

    pub fn expose(&mut self, view: &View) {
        self.memory.expose(view);
        self.emit(Event::Exposed(view));
    }

    /// Ends an allocation's scope. One that other cores reach outlasts that.
    pub fn release(&mut self, site: SiteId, view: &View) {
        if !self.memory.is_exposed(view) {
            self.delays.settle(view, &mut self.memory);
            self.memory.release(view);
            self.emit(Event::Released { site, view });
        }
    }

    /// Another buffer takes an allocation's memory.
    pub fn displace(&mut self, site: SiteId, view: &View) {
        self.emit(Event::Displaced { site, view });
        self.poison(view);
    }

    /// Makes a whole allocation unwritten again, unless another core may have written ahead.
    pub fn poison(&mut self, view: &View) {
        if !self.memory.is_exposed(view) {
            self.memory.poison(view);
            self.emit(Event::Poisoned(view));
        }
    }
}
