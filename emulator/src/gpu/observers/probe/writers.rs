//! The line that last wrote each byte of shared memory and each cell of tensor memory.

use std::ops::Range;

use tilesim_isa::SiteId;
use tilesim_isa::gpu::tcgen05::{TMEM_COLUMNS, TMEM_LANES};
use tilesim_isa::gpu::{ElementLayout, Program};

use crate::gpu::events::Extent;
use crate::gpu::machine::Pointer;
use crate::gpu::memory::Footprint;
use crate::probe::Probe;

/// Shared memory counts bytes. Tensor memory counts cells, lane after lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Space {
    Shared,
    Tensor,
}

pub(super) struct Writers {
    /// By block and space. Each grows as far as it is written.
    sites: Vec<[Vec<Option<SiteId>>; 2]>,
    watched: Vec<(usize, Space, Range<usize>)>,
    hits: Vec<usize>,
}

impl Writers {
    pub fn new(program: &Program, probe: &Probe) -> Writers {
        let byte_of = |layout: &Option<ElementLayout>, bytes: u64, index: &[u64]| {
            let layout = layout.as_ref().filter(|layout| layout.fits(bytes))?;
            Some(layout.bit_of(index)? as usize / 8)
        };
        let mut watched = Vec::new();
        for buffer in &program.shared_buffers {
            let (start, bytes) = (buffer.start as usize, buffer.bytes as usize);
            for (watch, index) in probe.watches_of(&buffer.name) {
                let part = index.map_or(Some(0..bytes), |index| {
                    byte_of(&buffer.layout, bytes as u64, index).map(|byte| byte..byte + 1)
                });
                watched.extend(
                    part.map(|part| (watch, Space::Shared, start + part.start..start + part.end)),
                );
            }
        }
        for buffer in program.tmem_buffers.iter().filter(|buffer| !buffer.columns.is_empty()) {
            let (first, width) = (buffer.columns.start, buffer.columns.len());
            let bytes = 4 * u64::from(TMEM_LANES) * width as u64;
            for (watch, index) in probe.watches_of(&buffer.name) {
                let mut add = |lane: usize, column: usize, count: usize| {
                    let start = Writers::cell(lane as u32, first) + column;
                    watched.push((watch, Space::Tensor, start..start + count));
                };
                match index.map(|index| byte_of(&buffer.layout, bytes, index)) {
                    None => (0..TMEM_LANES as usize).for_each(|lane| add(lane, 0, width)),
                    Some(Some(byte)) => add(byte / 4 / width, byte / 4 % width, 1),
                    Some(None) => {}
                }
            }
        }
        let blocks = program.shape.blocks_per_cluster() as usize;
        Writers { sites: vec![Default::default(); blocks], watched, hits: Vec::new() }
    }

    pub fn cell(lane: u32, column: u32) -> usize {
        lane as usize * TMEM_COLUMNS as usize + column as usize
    }

    #[inline(always)]
    pub fn written(&mut self, extent: &Extent, site: SiteId) {
        let mut shared = |block, start: u32, count| {
            self.note(block, Space::Shared, start as usize..start as usize + count, site);
        };
        match *extent {
            Extent::Bytes { at: Pointer::Shared(at), count } => shared(at.block, at.offset, count),
            Extent::Bytes { .. } | Extent::Rows { .. } | Extent::Pieces(_) => {}
            Extent::Scattered { places, lanes } | Extent::MatrixRows { places, rows: lanes } => {
                places
                    .offsets(lanes)
                    .for_each(|start| shared(places.lowest.block, start, places.bytes));
            }
            Extent::Chunks { at, footprint } => {
                footprint
                    .chunks()
                    .iter()
                    .for_each(|&start| shared(at.block, start, Footprint::CHUNK));
            }
            Extent::Tmem { block, ref lanes, ref columns } => {
                for start in lanes.clone().map(|lane| Writers::cell(lane, columns.start)) {
                    self.note(block, Space::Tensor, start..start + columns.len(), site);
                }
            }
        }
    }

    #[cold]
    fn note(&mut self, block: usize, space: Space, range: Range<usize>, site: SiteId) {
        for (watch, within, part) in &self.watched {
            let overlaps = part.start < range.end && range.start < part.end;
            if *within == space && overlaps && !self.hits.contains(watch) {
                self.hits.push(*watch);
            }
        }
        let sites = &mut self.sites[block][space as usize];
        sites.resize(sites.len().max(range.end), None);
        sites[range].fill(Some(site));
    }

    pub fn of(&self, block: usize, space: Space, at: usize) -> Option<SiteId> {
        *self.sites[block][space as usize].get(at)?
    }

    /// The watches of what has been written since this was last called.
    pub fn take_hits(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.hits)
    }
}
