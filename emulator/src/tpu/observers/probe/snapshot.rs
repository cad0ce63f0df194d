//! Copies the cores' buffers and semaphores for a probe.

use std::sync::Arc;

use ndarray::Dimension;
use tilesim_isa::gpu::ElementLayout;
use tilesim_isa::host_shape;
use tilesim_isa::number::Dtype;
use tilesim_isa::tpu::Space;

use super::{Probed, State, Tracked};
use crate::probe::{Barrier, Buffer, Snapshot, Stretches};
use crate::tpu::memory::AllocationId;

impl Probed<'_> {
    pub(super) fn snapshot(&self, state: State) -> Snapshot {
        let mut tracked: Vec<_> = self.buffers.iter().collect();
        tracked.sort_by_key(|(_, it)| (it.core != self.core, it.core, it.is_spare));
        let mut snapshot = Snapshot::default();
        for (&id, tracked) in tracked {
            match tracked.buffer.space {
                Space::Semaphore => {
                    snapshot.barriers.extend(self.semaphores(tracked, state.0.bytes(id)))
                }
                Space::Vmem => snapshot.buffers.push(self.buffer(state, id, tracked, "VMEM")),
                Space::SharedVmem => {
                    snapshot.buffers.push(self.buffer(state, id, tracked, "VMEM_SHARED"))
                }
                Space::Smem => snapshot.buffers.push(self.buffer(state, id, tracked, "SMEM")),
                Space::Hbm => {}
            }
        }
        snapshot
    }

    fn buffer(
        &self,
        (memory, definedness): State,
        id: AllocationId,
        tracked: &Tracked,
        space: &'static str,
    ) -> Buffer {
        let (mut defined, mut writers) = (Stretches::default(), Stretches::default());
        let bytes = tracked.buffer.bytes();
        tracked.writers.for_each(&(0..8 * bytes), |bits, &writer| {
            writers.push(bits.start, writer);
            if definedness.is_none() {
                defined.push(bits.start, writer.is_some());
            }
        });
        if let Some(definedness) = definedness {
            definedness
                .for_each_stretch(id, 8 * bytes, |bit, is_defined| defined.push(bit, is_defined));
        }
        let (name, layout) = (&tracked.buffer.name, tracked.layout());
        Buffer {
            name: if tracked.is_spare { format!("{name} (spare buffer)") } else { name.clone() },
            space,
            owner: self.track(tracked.core).owner(),
            raw: memory.bytes(id).to_vec(),
            is_logical: layout.is_some(),
            layout: layout.unwrap_or_else(|| ElementLayout::dense(Dtype::Uint(8), vec![bytes])),
            defined,
            writers,
            sites: Arc::clone(&self.sites),
        }
    }

    fn semaphores(&self, tracked: &Tracked, counts: &[u8]) -> Vec<Barrier> {
        let name = &tracked.buffer.name;
        let shape = host_shape(&tracked.buffer.shape);
        let semaphores = ndarray::indices(shape).into_iter().zip(counts.as_chunks().0);
        let barrier = |(index, &count): (ndarray::IxDyn, _)| Barrier {
            name: if index.ndim() == 0 {
                name.clone()
            } else {
                format!("{name}{:?}", index.slice())
            },
            owner: self.track(tracked.core).owner(),
            count: Some(i64::from_le_bytes(count)),
            ..Barrier::default()
        };
        semaphores.map(barrier).collect()
    }
}
