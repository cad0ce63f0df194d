//! Global memory, as it was last published.

use std::borrow::Cow;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::{ByteSet, GlobalBuffer, Program, Unwritten};

use super::POISON;
use super::accessed::Use;
use super::chunk::{Chunk, Outcome, Write};
use super::journal::{Journal, Lent};
use super::overlay::{Overlay, Page};
use super::page::{CHUNK_BYTES, Coverage};
use crate::finding::Advice;
use crate::host::for_each_on_threads;
use crate::{AccessKind, Buffers, Fault, Kind};

/// Fewer pages are published in less time than it takes to wake other threads.
const PAGES_FOR_THREADS: usize = 512;
/// Overlays are kept for later turns up to this size.
const MAX_SPARE_PAGES: usize = (32 << 20) / size_of::<Page>();

/// Where Linux puts a process's heap and mappings.
const HOST_ADDRESSES: Range<u64> = 0x5500_0000_0000..1 << 47;

/// A buffer's place in a set of buffers, which has room for only the first 64.
#[inline]
pub(in crate::gpu) fn buffer_bit(buffer: usize) -> u64 {
    if buffer < 64 { 1 << buffer } else { 0 }
}

enum Buffer<'a> {
    /// A kernel that writes to an input writes to a copy.
    Input(Cow<'a, [u8]>),
    Output(&'a mut [u8]),
}

/// The memory of all the devices of a launch.
pub(in crate::gpu) struct Global<'a> {
    buffers: Vec<Buffer<'a>>,
    /// For each buffer, the bytes that have no value yet.
    unwritten: &'a mut Vec<ByteSet>,
    /// Counts changes.
    version: u64,
    /// For memory that is only lent.
    journal: Option<&'a mut Journal>,
    /// What the launch has written, by the buffer and the start of a chunk.
    written: FxHashMap<(usize, usize), Coverage>,
    rewritten: u64,
    /// Empty overlays, and how many pages they have room for.
    spare: Vec<Overlay>,
    spare_pages: usize,
}

impl<'a> Global<'a> {
    pub fn new(
        program: &Program,
        Buffers { inputs, outputs }: Buffers<'a>,
        unwritten: &'a mut Vec<ByteSet>,
    ) -> Self {
        let devices = program.device.count;
        let (input_count, output_count) = (inputs.len() / devices, outputs.len() / devices);
        let (mut inputs, mut outputs) = (inputs.into_iter().map(Cow::from), outputs.into_iter());
        let mut buffers = Vec::new();
        for _ in 0..devices {
            buffers.extend(inputs.by_ref().take(input_count).map(Buffer::Input));
            for bytes in outputs.by_ref().take(output_count) {
                if !program.global_buffers[buffers.len()].starts_defined {
                    bytes.fill(POISON);
                }
                buffers.push(Buffer::Output(bytes));
            }
        }
        Global::with_statics(program, buffers, None, unwritten)
    }

    pub fn lent(
        program: &Program,
        lent: &'a mut [Lent],
        journal: &'a mut Journal,
        unwritten: &'a mut Vec<ByteSet>,
    ) -> Self {
        let buffers = lent.iter_mut().map(|lent| match lent {
            Lent::ReadOnly(bytes) => Buffer::Input(Cow::Borrowed(bytes)),
            Lent::Writable(bytes) => Buffer::Output(bytes),
        });
        Global::with_statics(program, buffers.collect(), Some(journal), unwritten)
    }

    fn with_statics(
        program: &Program,
        mut buffers: Vec<Buffer<'a>>,
        journal: Option<&'a mut Journal>,
        unwritten: &'a mut Vec<ByteSet>,
    ) -> Self {
        buffers.extend(program.statics.iter().map(|bytes| Buffer::Input(bytes.clone().into())));
        let at_start = |(buffer, declared): (&Buffer, &GlobalBuffer)| match buffer {
            Buffer::Output(bytes) if !declared.starts_defined => ByteSet::of(0..bytes.len()),
            _ => declared.unwritten.as_ref().map(|it| it.bytes.clone()).unwrap_or_default(),
        };
        *unwritten = buffers.iter().zip(&program.global_buffers).map(at_start).collect();
        let (written, spare) = Default::default();
        Global {
            buffers,
            unwritten,
            version: 0,
            journal,
            written,
            rewritten: 0,
            spare,
            spare_pages: 0,
        }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    #[inline]
    pub fn bytes(&self, buffer: usize) -> &[u8] {
        match &self.buffers[buffer] {
            Buffer::Input(bytes) => bytes,
            Buffer::Output(bytes) => bytes,
        }
    }

    #[inline]
    pub(super) fn note(&self, buffer: usize, bytes: Range<usize>) {
        if let Some(journal) = &self.journal {
            journal.touch(buffer, bytes);
        }
    }

    /// Does nothing unless the exact bytes are asked for.
    #[inline]
    pub(super) fn note_use(&self, how: Use, buffer: usize, bytes: Range<usize>) {
        if let Some(accessed) = self.journal.as_ref().and_then(|it| it.accessed.get(buffer)) {
            accessed.note(how, bytes);
        }
    }

    pub(super) fn notes_uses(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| !journal.accessed.is_empty())
    }

    /// Whether it is known that no cluster has read or written a buffer.
    pub fn is_untouched(&self, buffer: usize) -> bool {
        let is_untouched = |journal: &&mut Journal| journal.touched(buffer).next().is_none();
        self.journal.as_ref().is_some_and(is_untouched)
    }

    pub(super) fn is_input(&self, buffer: usize) -> bool {
        matches!(self.buffers[buffer], Buffer::Input(_))
    }

    pub(super) fn is_pristine_input(&self, buffer: usize) -> bool {
        matches!(self.buffers[buffer], Buffer::Input(Cow::Borrowed(_)))
    }

    /// How many bytes of a buffer were never written, and the offset of the first, if any.
    pub fn unwritten_bytes(&self, buffer: usize) -> Option<(u64, usize)> {
        let bytes = &self.unwritten[buffer];
        bytes.first().map(|first| (bytes.count() as u64, first))
    }

    #[inline]
    pub(super) fn unwritten(&self, buffer: usize) -> &ByteSet {
        &self.unwritten[buffer]
    }

    /// Whether the unwritten bytes of a line are as their allocation left them.
    pub(super) fn holds_fill(&self, buffer: usize, start: usize) -> bool {
        let unwritten = self.unwritten[buffer].line(start);
        let mut bytes = self.bytes(buffer)[start..].iter().take(ByteSet::LINE_BYTES).enumerate();
        bytes.all(|(at, &byte)| byte == Unwritten::FILL[at % 2] || unwritten >> at & 1 == 0)
    }

    /// The bits of the buffers that are written in place, if all their writes can be taken back.
    pub fn revocable_outputs(&self, program: &Program) -> u64 {
        let mut outputs = (0..self.buffers.len()).filter(|&buffer| !self.is_input(buffer));
        let bits = outputs.clone().fold(0, |bits, buffer| bits | buffer_bit(buffer));
        let is_revocable = self.journal.is_some()
            || outputs.all(|buffer| !program.global_buffers[buffer].starts_defined);
        if is_revocable { bits } else { 0 }
    }

    /// The bits of the buffers in which the launch has written some byte twice.
    pub fn rewritten(&self) -> u64 {
        self.rewritten
    }

    /// Makes the writes of one overlay after the other.
    pub fn publish(&mut self, overlays: &mut [Overlay]) {
        let mut writes = Vec::with_capacity(overlays.iter().map(|it| it.places.len()).sum());
        for overlay in overlays {
            self.rewritten |= overlay.rewritten();
            writes.extend(overlay.places.iter().copied().zip(&mut overlay.pages));
        }
        if self.journal.as_mut().is_some_and(|journal| !journal.has_room_for(writes.len())) {
            return;
        }
        let chunk_of = |&((buffer, start), _): &Write| (buffer, start - start % CHUNK_BYTES);
        writes.sort_by_key(chunk_of);
        let (is_large, mut chunks) = (writes.len() >= PAGES_FOR_THREADS, Vec::new());
        let mut buffers = self.buffers.iter_mut().enumerate();
        for writes in writes.chunk_by_mut(|one, other| one.0.0 == other.0.0) {
            let (_, buffer) = buffers.find(|it| it.0 == writes[0].0.0).expect("they are sorted");
            let bytes = match buffer {
                Buffer::Input(bytes) => bytes.to_mut(),
                Buffer::Output(bytes) => &mut **bytes,
            };
            let (mut parts, mut passed) = (bytes.chunks_mut(CHUNK_BYTES), 0);
            for writes in writes.chunk_by_mut(|one, other| chunk_of(one) == chunk_of(other)) {
                let place = chunk_of(&writes[0]);
                let skipped = place.1 - std::mem::replace(&mut passed, place.1 + CHUNK_BYTES);
                chunks.push(Chunk {
                    place,
                    bytes: parts.nth(skipped / CHUNK_BYTES).expect("writes are within bounds"),
                    writes,
                    written: self.written.remove(&place).unwrap_or_default(),
                    saved: self.journal.as_mut().and_then(|journal| journal.take(place)),
                    outcome: Outcome::default(),
                });
            }
        }
        for_each_on_threads(&mut chunks, is_large, Chunk::publish);
        for chunk in chunks {
            let (place @ (buffer, _), outcome) = (chunk.place, &chunk.outcome);
            chunk.define(&mut self.unwritten[buffer]);
            self.version += u64::from(outcome.has_changed);
            self.rewritten |= if outcome.has_rewritten { buffer_bit(buffer) } else { 0 };
            self.written.insert(place, chunk.written);
            if let (Some(journal), Some(saved)) = (&mut self.journal, chunk.saved) {
                journal.put(place, saved);
            }
        }
    }

    /// Memory that is new to the process costs more than the writes that fill it.
    pub fn recycle(&mut self, overlays: Vec<Overlay>) {
        for mut overlay in overlays {
            let pages = overlay.pages.capacity();
            if pages != 0 && self.spare_pages + pages <= MAX_SPARE_PAGES {
                overlay.clear();
                self.spare_pages += pages;
                self.spare.push(overlay);
            }
        }
    }

    /// An empty overlay.
    pub fn overlay(&mut self) -> Overlay {
        let overlay = self.spare.pop().unwrap_or_default();
        self.spare_pages -= overlay.pages.capacity();
        overlay
    }
}

/// The index of the element at a byte offset. Any excess goes to the outermost dimension.
pub(in crate::gpu) fn global_element(buffer: &GlobalBuffer, offset: i64) -> Vec<i64> {
    let mut rest = (8 * offset).div_euclid(buffer.element_bits.into());
    let mut index = vec![0; buffer.shape.len()];
    for (axis, &size) in buffer.shape.iter().enumerate().rev() {
        let size = (size as i64).max(1);
        (index[axis], rest) =
            if axis == 0 { (rest, 0) } else { (rest.rem_euclid(size), rest.div_euclid(size)) };
    }
    index
}

#[cold]
pub(super) fn out_of_bounds(
    buffer: &GlobalBuffer,
    size: usize,
    offset: i64,
    count: usize,
    kind: AccessKind,
) -> Fault {
    let GlobalBuffer { name, shape, .. } = buffer;
    let index = global_element(buffer, if offset < 0 { offset } else { offset.max(size as i64) });
    let message = format!(
        "a {kind} of {count} bytes reaches element {index:?} of {}, whose shape is {shape:?}",
        crate::finding::quoted(name)
    );
    Fault::new(Kind::OutOfBounds, message).in_buffer(name, Some(index))
}

#[cold]
pub(super) fn unmapped(program: &Program, address: u64) -> Fault {
    if program.device.is_multicast(address) {
        return crate::gpu::machine::illegal(
            "only `multimem` and bulk stores can use a multimem address",
        );
    }
    if program.is_ptx && !program.address_map.is_complete && HOST_ADDRESSES.contains(&address) {
        return Fault::unsupported(format!(
            "a pointer to memory that the launch was not given: {address:#x} looks like the host's, but lies in none of its arrays"
        ));
    }
    let message = format!("the address {address:#x} lies in none of the kernel's buffers");
    let fault = Fault::new(Kind::OutOfBounds, message).at_address(address);
    match program.device.count {
        1 => fault.with_advice(Advice::GlobalBounds, program.producer),
        count => fault.with_help(format!(
            "if this is a remote reference or semaphore, check its device: the mesh has 0 to {}",
            count - 1
        )),
    }
}
