//! Copies a cluster's named buffers and mbarriers for a probe.

use std::sync::Arc;

use tilesim_isa::SiteId;
use tilesim_isa::gpu::tcgen05::{TMEM_COLUMNS, TMEM_LANES};
use tilesim_isa::gpu::{ElementLayout, SharedBuffer, TmemBuffer};
use tilesim_isa::number::Dtype;

use super::{Probed, Space, Writers};
use crate::gpu::machine::SharedPointer;
use crate::gpu::memory::{ClusterMemory, mbarrier};
use crate::gpu::observers::definedness::Definedness;
use crate::probe::{Barrier, Buffer, Snapshot, Stretches};

/// A byte, whether the checker takes it to be defined, and its writer.
type Byte = (u8, bool, Option<SiteId>);

impl Probed<'_> {
    /// The block of rank `first` comes first.
    pub(super) fn snapshot(
        &self,
        memory: &ClusterMemory,
        definedness: Option<&Definedness>,
        first: usize,
    ) -> Snapshot {
        let (mut snapshot, program, mbarriers) =
            (Snapshot::default(), self.program, &memory.mbarriers);
        for block in (first..program.shape.blocks_per_cluster() as usize).chain(0..first) {
            let start = snapshot.buffers.len();
            let shared = program.shared_buffers.iter().enumerate().filter(|&(at, buffer)| {
                let start = SharedPointer { block, offset: buffer.start, origin: None };
                !program.shared_buffers[..at].contains(buffer) && mbarriers.state(start).is_none()
            });
            snapshot.buffers.extend(
                shared.filter_map(|(_, it)| self.shared_buffer(memory, definedness, block, it)),
            );
            let tensor = program.tmem_buffers.iter();
            snapshot
                .buffers
                .extend(tensor.filter_map(|it| self.tmem_buffer(memory, definedness, block, it)));
            // What the kernel has no name for is described in words, and comes last.
            snapshot.buffers[start..].sort_by_key(|it| it.name.contains(' ') && !it.is_logical);
            snapshot.barriers.extend(mbarriers.of_block(block).into_iter().map(|(at, state)| {
                Barrier {
                    name: mbarrier::name(program, at),
                    owner: self.owner(block),
                    phase: Some(state.phase),
                    pending_arrivals: Some(state.pending_arrivals),
                    pending_bytes: Some(state.pending_bytes),
                    count: None,
                }
            }));
        }
        snapshot
    }

    fn shared_buffer(
        &self,
        memory: &ClusterMemory,
        definedness: Option<&Definedness>,
        block: usize,
        buffer: &SharedBuffer,
    ) -> Option<Buffer> {
        let range = buffer.start as usize..buffer.start as usize + buffer.bytes as usize;
        let bytes =
            memory.shared_bytes(block).get(range.clone()).filter(|bytes| !bytes.is_empty())?;
        let bytes = bytes.iter().zip(range).map(|(&byte, at)| {
            let pointer = SharedPointer { block, offset: at as u32, origin: None };
            let is_defined = definedness.is_none_or(|it| it.has_defined(pointer, 1));
            (byte, is_defined, self.writers.of(block, Space::Shared, at))
        });
        let plain = ElementLayout::dense(Dtype::Uint(8), vec![buffer.bytes.into()]);
        Some(collect(self, block, (&buffer.name, "SMEM"), &buffer.layout, plain, bytes.collect()))
    }

    fn tmem_buffer(
        &self,
        memory: &ClusterMemory,
        definedness: Option<&Definedness>,
        block: usize,
        buffer: &TmemBuffer,
    ) -> Option<Buffer> {
        let columns = &buffer.columns;
        if columns.is_empty() || columns.end > TMEM_COLUMNS {
            return None;
        }
        let cells = (0..TMEM_LANES).flat_map(|lane| columns.clone().map(move |at| (lane, at)));
        let bytes = cells.flat_map(|(lane, column)| {
            let writer = self.writers.of(block, Space::Tensor, Writers::cell(lane, column));
            let defined = definedness.map(|it| it.defined_bytes(block, lane, column));
            let bytes = memory.tmem_cell(block, lane, column).to_le_bytes();
            bytes.into_iter().zip(defined.unwrap_or([true; 4])).map(move |(b, d)| (b, d, writer))
        });
        let shape = vec![TMEM_LANES.into(), columns.len() as u64];
        let plain = ElementLayout::dense(Dtype::Uint(32), shape);
        Some(collect(self, block, (&buffer.name, "TMEM"), &buffer.layout, plain, bytes.collect()))
    }
}

/// `plain` stands in for a layout that is unknown.
fn collect(
    probed: &Probed,
    block: usize,
    (name, space): (&str, &'static str),
    layout: &Option<ElementLayout>,
    plain: ElementLayout,
    bytes: Vec<Byte>,
) -> Buffer {
    let layout = layout.clone().filter(|it| it.dtype.is_some() && it.fits(bytes.len() as u64));
    Buffer {
        name: name.to_owned(),
        space,
        owner: probed.owner(block),
        raw: bytes.iter().map(|byte| byte.0).collect(),
        is_logical: layout.is_some(),
        layout: layout.unwrap_or(plain),
        defined: Stretches::of_bytes(bytes.iter().map(|byte| byte.1 && byte.2.is_some())),
        writers: Stretches::of_bytes(bytes.iter().map(|byte| byte.2)),
        sites: Arc::clone(&probed.sites),
    }
}
