//! Global memory, and the writes that a cluster has made to it but not yet published.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::{ByteSet, GlobalBuffer, Program, Unwritten};

use super::journal::{Journal, Lent};
use super::{POISON, overwrite};
use crate::finding::Advice;
use crate::{AccessKind, Buffers, Fault, Kind};

const PAGE_BYTES: usize = ByteSet::LINE_BYTES;

/// Where Linux puts a process's heap and mappings.
const HOST_ADDRESSES: std::ops::Range<u64> = 0x5500_0000_0000..1 << 47;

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
        Global { buffers, unwritten, version: 0, journal }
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
    pub(super) fn note(&self, buffer: usize, bytes: Range) {
        if let Some(journal) = &self.journal {
            journal.touch(buffer, bytes);
        }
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

    #[inline]
    pub(super) fn has_unwritten(&self, buffer: usize) -> bool {
        !self.unwritten[buffer].is_empty()
    }

    /// How many bytes of a buffer were never written, and the offset of the first, if any.
    pub fn unwritten_bytes(&self, buffer: usize) -> Option<(u64, usize)> {
        let bytes = &self.unwritten[buffer];
        bytes.first().map(|first| (bytes.count() as u64, first))
    }

    /// Whether the unwritten bytes of a page are as their allocation left them.
    fn holds_fill(&self, buffer: usize, start: usize) -> bool {
        let unwritten = self.unwritten[buffer].line(start);
        let mut bytes = self.bytes(buffer)[start..].iter().take(PAGE_BYTES).enumerate();
        bytes.all(|(at, &byte)| byte == Unwritten::FILL[at % 2] || unwritten >> at & 1 == 0)
    }

    pub fn publish(&mut self, overlay: Overlay) {
        for page in overlay.pages {
            self.unwritten[page.buffer].remove_from_line(page.start, page.written);
            let bytes = match &mut self.buffers[page.buffer] {
                Buffer::Input(bytes) => bytes.to_mut(),
                Buffer::Output(bytes) => &mut **bytes,
            };
            let (bytes, mut rest) = (&mut bytes[page.start..], page.written);
            while rest != 0 {
                let start = rest.trailing_zeros() as usize;
                let run = start..start + (rest >> start).trailing_ones() as usize;
                rest &= !ByteSet::mask(&run);
                let (old, new) = (&mut bytes[run.clone()], &page.bytes[run]);
                let may_write = |journal: &mut &mut Journal| {
                    old != new && journal.save(page.buffer, page.start + start, old)
                };
                if self.journal.as_mut().is_none_or(may_write) {
                    self.version += u64::from(overwrite(old, new));
                }
            }
        }
    }
}

struct Page {
    buffer: usize,
    start: usize,
    /// The page as the cluster sees it.
    bytes: [u8; PAGE_BYTES],
    /// A bit per byte.
    written: u128,
}

#[derive(Default)]
pub(in crate::gpu) struct Overlay {
    pages: Vec<Page>,
    /// By buffer and start.
    positions: FxHashMap<(usize, usize), usize>,
    /// The buffers that have pages here. Reads of the others need no lookup.
    written_buffers: Vec<usize>,
}

impl Overlay {
    pub fn bytes(&self) -> usize {
        self.pages.len() * size_of::<Page>()
    }

    /// The buffer and the start of each page that has been written.
    pub fn pages(&self) -> impl Iterator<Item = (usize, usize)> {
        self.pages.iter().map(|page| (page.buffer, page.start))
    }

    /// The start of each page that has some of these bytes.
    pub fn pages_of(bytes: &Range) -> impl Iterator<Item = usize> {
        split(bytes.start, bytes.len()).map(|page| page.0)
    }

    pub(super) fn has_written(&self, buffer: usize) -> bool {
        self.written_buffers.contains(&buffer)
    }

    /// Whether publishing would leave these bytes as they are.
    pub fn leaves_unchanged(&self, global: &Global, buffer: usize, bytes: Range) -> bool {
        split(bytes.start, bytes.len()).all(|(start, in_page, _)| {
            let published = &global.bytes(buffer)[start + in_page.start..][..in_page.len()];
            self.positions
                .get(&(buffer, start))
                .is_none_or(|&position| self.pages[position].bytes[in_page] == *published)
        })
    }

    #[inline]
    pub(super) fn read(&self, global: &Global, buffer: usize, offset: usize, bytes: &mut [u8]) {
        bytes.copy_from_slice(&global.bytes(buffer)[offset..][..bytes.len()]);
        global.note(buffer, offset..offset + bytes.len());
        if self.has_written(buffer) {
            for (start, in_page, in_access) in split(offset, bytes.len()) {
                if let Some(&position) = self.positions.get(&(buffer, start)) {
                    bytes[in_access].copy_from_slice(&self.pages[position].bytes[in_page]);
                }
            }
        }
    }

    /// Whether each of some bytes is still unwritten as far as the cluster can see, if any is.
    #[inline]
    pub(super) fn unwritten(
        &self,
        program: &Program,
        global: &Global,
        buffer: usize,
        bytes: Range,
    ) -> Option<Vec<bool>> {
        let published = Some(&global.unwritten[buffer]).filter(|it| !it.is_empty())?;
        let is_hosts = program.global_buffers[buffer].starts_defined;
        let pages = || {
            split(bytes.start, bytes.len()).map(|(start, in_page, _)| {
                let mut page = published.line(start) & ByteSet::mask(&in_page);
                if page != 0
                    && let Some(&own) = self.positions.get(&(buffer, start))
                {
                    page &= !self.pages[own].written;
                }
                let is_stale = page != 0 && is_hosts && !global.holds_fill(buffer, start);
                (if is_stale { 0 } else { page }, in_page)
            })
        };
        let bits = |(page, in_page): (u128, Range)| in_page.map(move |byte| page >> byte & 1 != 0);
        pages().any(|page| page.0 != 0).then(|| pages().flat_map(bits).collect())
    }

    /// Returns whether anything changed.
    pub(super) fn write(
        &mut self,
        global: &Global,
        buffer: usize,
        offset: usize,
        bytes: &[u8],
    ) -> bool {
        let mut changed = false;
        for (start, in_page, in_access) in split(offset, bytes.len()) {
            let page = self.page(global, buffer, start);
            page.written |= ByteSet::mask(&in_page);
            changed |= overwrite(&mut page.bytes[in_page], &bytes[in_access]);
        }
        changed
    }

    fn page(&mut self, global: &Global, buffer: usize, start: usize) -> &mut Page {
        let position = *self.positions.entry((buffer, start)).or_insert_with(|| {
            let mut page = Page { buffer, start, bytes: [0; PAGE_BYTES], written: 0 };
            let published = &global.bytes(buffer)[start..];
            let count = published.len().min(PAGE_BYTES);
            page.bytes[..count].copy_from_slice(&published[..count]);
            global.note(buffer, start..start + count);
            if !self.written_buffers.contains(&buffer) {
                self.written_buffers.push(buffer);
            }
            self.pages.push(page);
            self.pages.len() - 1
        });
        &mut self.pages[position]
    }
}

type Range = std::ops::Range<usize>;

/// For each page of an access: its start, and their common bytes within the page and the access.
fn split(offset: usize, count: usize) -> impl Iterator<Item = (usize, Range, Range)> {
    (offset - offset % PAGE_BYTES..offset + count).step_by(PAGE_BYTES).map(move |start| {
        let (from, to) = (start.max(offset), (start + PAGE_BYTES).min(offset + count));
        (start, from - start..to - start, from - offset..to - offset)
    })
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
    if program.is_ptx && HOST_ADDRESSES.contains(&address) {
        return Fault::unsupported(format!(
            "a pointer to memory that the launch was not given: {address:#x} looks like the host's, but lies in none of its arrays"
        ));
    }
    let message = format!("the address {address:#x} lies in none of the kernel's buffers");
    let fault = Fault::new(Kind::OutOfBounds, message);
    match program.device.count {
        1 => fault.with_advice(Advice::GlobalBounds, program.producer),
        count => fault.with_help(format!(
            "if this is a remote reference or semaphore, check its device: the mesh has 0 to {}",
            count - 1
        )),
    }
}
