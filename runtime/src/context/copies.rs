//! Copies and fills of up to three dimensions.

use std::ops::Range;
use std::sync::Arc;

use tilesim_emulator::gpu::Use;
use tilesim_emulator::{Fault, Kind, Severity};

use super::State;
use super::call::{Answer, Call, Code, Handle};
use super::history::Footprint;
use super::memory::MemoryKind;
use super::work::{Step, Work};
use crate::allocation::Allocation;

/// One side of a copy.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    address: u64,
    /// The bytes from row to row, and from slice to slice.
    pub pitches: [usize; 2],
    /// Whether the call allows memory that the runtime does not know.
    may_be_pageable: bool,
}

#[derive(Clone)]
pub struct Copy {
    pub to: Rows,
    pub from: Rows,
    /// The bytes of a row, the rows of a slice, and the slices.
    pub extent: [usize; 3],
    /// The rows of `from`, if they are pageable and the copy runs after its call has returned.
    staged: Option<Arc<[u8]>>,
}

#[derive(Clone)]
pub struct Fill {
    pub to: Rows,
    pub extent: [usize; 3],
    /// Of 1, 2 or 4 bytes.
    pub element: Vec<u8>,
}

impl Rows {
    pub fn on_device(address: u64, pitches: [usize; 2]) -> Rows {
        Rows { address, pitches, may_be_pageable: false }
    }

    /// # Safety
    /// Unless the runtime knows the address, each copy that is given these rows must be able to use
    /// them as [`Allocation::borrow`] asks, whenever CUDA might run it.
    #[expect(unsafe_code, reason = "a program lends its memory by address")]
    pub unsafe fn anywhere(address: u64, pitches: [usize; 2]) -> Rows {
        Rows { address, pitches, may_be_pageable: true }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// From the first byte to the last. No size is 0.
    fn span(&self, [width, height, depth]: [usize; 3]) -> Option<Range<u64>> {
        let [row, slice] = self.pitches;
        let last = (height - 1).checked_mul(row)?.checked_add((depth - 1).checked_mul(slice)?)?;
        Some(self.address..self.address.checked_add(last.checked_add(width)? as u64)?)
    }

    /// As offsets in the span.
    fn each(self, [width, height, depth]: [usize; 3]) -> impl Iterator<Item = Range<usize>> {
        let [row, slice] = self.pitches;
        let starts = (0..depth).flat_map(move |z| (0..height).map(move |y| z * slice + y * row));
        starts.map(move |start| start..start + width)
    }

    fn addresses(self, extent: [usize; 3]) -> impl Iterator<Item = Range<u64>> {
        self.each(extent)
            .map(move |it| self.address + it.start as u64..self.address + it.end as u64)
    }
}

impl Copy {
    pub fn new(to: Rows, from: Rows, extent: [usize; 3]) -> Copy {
        Copy { to, from, extent, staged: None }
    }
}

impl State {
    /// Submits a copy or a fill. The host waits where "API synchronization behavior" says that it does.
    pub fn transfer(
        &mut self,
        stream: Handle,
        call: &Call,
        work: Work,
        is_blocking: bool,
    ) -> Answer {
        let is_hosts = |rows: &Rows| match self.memory.at(rows.address).map(|it| it.kind) {
            Some(kind) => matches!(
                kind,
                MemoryKind::Pinned(_) | MemoryKind::Registered(_) | MemoryKind::Managed
            ),
            None => self.memory.is_pageable(rows.address),
        };
        let waits = match &work {
            Work::Copy(Copy { to, from, .. }) if is_blocking => is_hosts(to) || is_hosts(from),
            Work::Copy(Copy { to, from, .. }) => {
                self.memory.is_pageable(to.address)
                    || (is_hosts(to) && self.memory.is_pageable(from.address))
            }
            Work::Fill(fill) => is_blocking && is_hosts(&fill.to),
            _ => false,
        };
        self.submit(stream, call, work)?;
        match waits && self.stream(stream, call.gpu)?.capture.is_none() {
            true => self.synchronize_stream(stream, call.gpu, false),
            false => Ok(()),
        }
    }

    /// The host's bytes for the span of some rows.
    #[expect(unsafe_code, reason = "a program lends its memory by address")]
    fn locate(&self, rows: Rows, extent: [usize; 3], subject: &str) -> Result<Allocation, Fault> {
        let span = rows.span(extent).unwrap_or(rows.address..u64::MAX);
        if let Some(block) = self.memory.at(span.start) {
            return self.memory.part(&span).ok_or_else(|| {
                let (name, size) = (block.name(), block.memory.range().len());
                let (bytes, offset) = (span.end - span.start, span.start - block.addresses().start);
                let message = format!(
                    "{subject} spans {bytes} bytes from byte {offset} of {name}, which has {size}"
                );
                Fault::new(Kind::OutOfBounds, message)
                    .in_buffer(name, Some(vec![size as i64]))
                    .with_help("sizes are in bytes, both here and in the allocation")
            });
        }
        if rows.may_be_pageable
            && span.start >> 16 != 0
            && span.end >> 48 == 0
            && self.memory.is_pageable(span.start)
        {
            // SAFETY: as `Rows::anywhere` was promised.
            return Ok(unsafe {
                Allocation::borrow(span.start as usize, (span.end - span.start) as usize, true)
            });
        }
        Err(self.memory.stray(span.start, subject))
    }

    fn reach(
        &mut self,
        rows: Rows,
        extent: [usize; 3],
        side: &str,
        call: &Call,
    ) -> Answer<Allocation> {
        self.locate(rows, extent, &format!("the {side} of `{}`", call.function)).map_err(|fault| {
            self.report(call.finding(fault));
            Code::InvalidValue
        })
    }

    pub(super) fn stage(&self, copy: &mut Copy) {
        let is_needed = self.memory.is_pageable(copy.from.address) && !copy.extent.contains(&0);
        if is_needed && let Ok(from) = self.locate(copy.from, copy.extent, "") {
            let rows = copy.from.each(copy.extent).map(|row| from.part(row).read(<[u8]>::to_vec));
            copy.staged = Some(rows.flatten().collect());
        }
    }

    pub(super) fn run_copy(
        &mut self,
        &Copy { to, from, extent, ref staged }: &Copy,
        step: &Step,
    ) -> Answer {
        if extent.contains(&0) {
            return Ok(());
        }
        let target = self.reach(to, extent, "destination", &step.call)?;
        let source = self.reach(from, extent, "source", &step.call)?;
        let mut footprint = Footprint::default();
        for (how, rows) in [(Use::Read, from), (Use::Write, to)] {
            if self.memory.at(rows.address).is_some() {
                footprint.add(how, rows.addresses(extent));
            }
        }
        self.touch(step, &footprint).0?;
        self.carry_marks(to, from, extent, step);
        for (number, (new, old)) in to.each(extent).zip(from.each(extent)).enumerate() {
            match staged {
                Some(rows) => target.part(new).put(&rows[number * extent[0]..][..extent[0]]),
                None => target.part(new).copy_from(&source.part(old)),
            }
        }
        Ok(())
    }

    /// What is unwritten on a GPU stays so in a copy, and is worth a warning if it reaches the host.
    fn carry_marks(&mut self, to: Rows, from: Rows, extent: [usize; 3], step: &Step) {
        let source = self.memory.at(from.address).filter(|it| it.kind == MemoryKind::Device);
        let target = self.memory.at(to.address).filter(|it| it.kind == MemoryKind::Device);
        let (mut first, mut count, mut copied) = (None, 0, Vec::new());
        for (new, old) in to.addresses(extent).zip(from.addresses(extent)) {
            let start = source.map_or(old.start, |it| it.addresses().start);
            let offsets = (old.start - start) as usize..(old.end - start) as usize;
            let gaps = source
                .map(|it| self.device.marks.within(&it.memory, offsets.clone()))
                .unwrap_or_default();
            first = first.or(gaps.first().map(|gap| gap.start));
            count += gaps.iter().map(Range::len).sum::<usize>();
            if let Some(target) = target {
                let shifted = |at: usize| {
                    (new.start - target.addresses().start) as usize + at - offsets.start
                };
                copied.extend(gaps.iter().map(|gap| shifted(gap.start)..shifted(gap.end)));
            }
            self.define(new);
        }
        if let Some(target) = target.filter(|_| !copied.is_empty()) {
            self.device.marks.undefine(target.memory, &target.site, copied);
        } else if let (Some(block), Some(first)) = (source, first) {
            let message = format!(
                "{count} bytes of {} that nothing has written are copied to the host",
                block.name()
            );
            let fault = Fault::new(Kind::Uninitialized, message)
                .in_buffer(block.name(), Some(vec![first as i64]))
                .with_note(format!("it was allocated at {:#}", block.site))
                .with_help(
                    "unless they are padding, check that the kernel writes all of its output",
                );
            let mut finding = step.call.finding(fault);
            finding.severity = Severity::Warning;
            self.report(finding);
        }
    }

    pub(super) fn define(&self, addresses: Range<u64>) {
        if let Some(block) = self.memory.at(addresses.start) {
            let [start, end] =
                [addresses.start, addresses.end].map(|it| (it - block.addresses().start) as usize);
            self.device.marks.define(block.memory.range().start, start..end, Vec::new());
        }
    }

    pub(super) fn run_fill(
        &mut self,
        &Fill { to, extent, ref element }: &Fill,
        step: &Step,
    ) -> Answer {
        if extent.contains(&0) {
            return Ok(());
        }
        let target = self.reach(to, extent, "destination", &step.call)?;
        let mut footprint = Footprint::default();
        footprint.add(Use::Write, to.addresses(extent));
        self.touch(step, &footprint).0?;
        to.each(extent).for_each(|row| target.part(row).repeat(element));
        to.addresses(extent).for_each(|row| self.define(row));
        Ok(())
    }
}
