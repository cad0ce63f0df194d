//! The writes that a cluster has made to global memory but not yet published.

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::{ByteSet, Program};

use super::accessed::Use;
use super::global::{Global, buffer_bit};
use super::page::{PAGE_BYTES, PageMask, split};

type Range = std::ops::Range<usize>;

pub(super) struct Page {
    /// Only those that are `written` count. Publishing leaves the bits that it has flipped.
    pub bytes: [u8; PAGE_BYTES],
    pub written: PageMask,
    /// Whether publishing has flipped any.
    pub has_changed: bool,
}

#[derive(Default)]
pub(in crate::gpu) struct Overlay {
    pub(super) pages: Vec<Page>,
    /// The buffer and the start of each.
    pub(super) places: Vec<(usize, usize)>,
    positions: FxHashMap<(usize, usize), usize>,
    /// The buffers that have pages here. Reads of the others need no lookup.
    written_buffers: Vec<usize>,
    rewritten: u64,
}

impl Overlay {
    pub fn bytes(&self) -> usize {
        self.pages.len() * size_of::<Page>()
    }

    /// The buffer and the start of each page that has been written.
    pub fn pages(&self) -> impl Iterator<Item = (usize, usize)> {
        self.places.iter().copied()
    }

    /// The start of each page that has some of these bytes.
    pub fn pages_of(bytes: &Range) -> impl Iterator<Item = usize> {
        split::<PAGE_BYTES>(bytes.clone()).map(|page| page.0)
    }

    #[inline]
    pub(super) fn has_written(&self, buffer: usize) -> bool {
        self.written_buffers.contains(&buffer)
    }

    /// Whether each buffer that has been written has its [`buffer_bit`] in `buffers`.
    pub fn is_within(&self, buffers: u64) -> bool {
        self.written_buffers.iter().all(|&buffer| buffer_bit(buffer) & buffers != 0)
    }

    /// The bits of the buffers in which some byte has been written twice.
    #[inline]
    pub fn rewritten(&self) -> u64 {
        self.rewritten
    }

    /// Whether publishing has changed any of these bytes, all of which were written.
    pub fn has_changed(&self, buffer: usize, bytes: Range) -> bool {
        split::<PAGE_BYTES>(bytes).any(|(start, in_page, _)| {
            let page = self.get(buffer, start).filter(|page| page.has_changed);
            page.is_some_and(|page| page.bytes[in_page].iter().any(|&flipped| flipped != 0))
        })
    }

    /// Keeps its memory.
    pub(super) fn clear(&mut self) {
        self.pages.clear();
        self.places.clear();
        self.positions.clear();
        self.written_buffers.clear();
        self.rewritten = 0;
    }

    #[inline]
    pub(super) fn read(&self, global: &Global, buffer: usize, offset: usize, bytes: &mut [u8]) {
        bytes.copy_from_slice(&global.bytes(buffer)[offset..][..bytes.len()]);
        global.note(buffer, offset..offset + bytes.len());
        global.note_use(Use::Read, buffer, offset..offset + bytes.len());
        if self.has_written(buffer) {
            self.patch(buffer, offset, bytes);
        }
    }

    fn patch(&self, buffer: usize, offset: usize, bytes: &mut [u8]) {
        for (start, in_page, _) in split::<PAGE_BYTES>(offset..offset + bytes.len()) {
            let Some(page) = self.get(buffer, start) else { continue };
            for run in page.written.and(PageMask::of(&in_page)).runs() {
                bytes[start + run.start - offset..][..run.len()].copy_from_slice(&page.bytes[run]);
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
        let published = Some(global.unwritten(buffer)).filter(|it| !it.is_empty())?;
        let declared = program.global_buffers[buffer].unwritten.as_ref();
        let is_hosts = declared.is_some_and(|it| it.stretches.is_empty());
        let lines = || {
            split::<{ ByteSet::LINE_BYTES }>(bytes.clone()).map(|(start, in_line, _)| {
                let mut line = published.line(start) & ByteSet::mask(&in_line);
                if line != 0
                    && let Some(own) = self.get(buffer, start - start % PAGE_BYTES)
                {
                    line &= !own.written.line(start);
                }
                let is_stale = line != 0 && is_hosts && !global.holds_fill(buffer, start);
                (if is_stale { 0 } else { line }, in_line)
            })
        };
        let bits = |(line, in_line): (u128, Range)| in_line.map(move |byte| line >> byte & 1 != 0);
        lines().any(|line| line.0 != 0).then(|| lines().flat_map(bits).collect())
    }

    /// Shows `replaced` each part of `bytes`, and what the cluster saw there before.
    #[inline]
    pub(super) fn write(
        &mut self,
        global: &Global,
        buffer: usize,
        offset: usize,
        bytes: &[u8],
        mut replaced: impl FnMut(Range, &[u8]),
    ) {
        for (start, in_page, in_access) in split::<PAGE_BYTES>(offset..offset + bytes.len()) {
            let (position, mask) = (self.position(global, buffer, start), PageMask::of(&in_page));
            let (page, published) = (&mut self.pages[position], &global.bytes(buffer)[start..]);
            if page.written.and(mask).is_empty() {
                replaced(in_access.clone(), &published[in_page.clone()]);
            } else {
                self.rewritten |= buffer_bit(buffer);
                for run in mask.without(page.written).runs() {
                    page.bytes[run.clone()].copy_from_slice(&published[run]);
                }
                replaced(in_access.clone(), &page.bytes[in_page.clone()]);
            }
            page.written = page.written.or(mask);
            page.bytes[in_page].copy_from_slice(&bytes[in_access]);
        }
    }

    #[inline]
    fn get(&self, buffer: usize, start: usize) -> Option<&Page> {
        self.positions.get(&(buffer, start)).map(|&position| &self.pages[position])
    }

    #[inline]
    fn position(&mut self, global: &Global, buffer: usize, start: usize) -> usize {
        *self.positions.entry((buffer, start)).or_insert_with(|| {
            global.note(buffer, start..start + 1);
            if !self.written_buffers.contains(&buffer) {
                self.written_buffers.push(buffer);
            }
            let (bytes, written) = ([0; PAGE_BYTES], PageMask::default());
            self.pages.push(Page { bytes, written, has_changed: false });
            self.places.push((buffer, start));
            self.pages.len() - 1
        })
    }
}
