//! Indirect DMAs, DMAs without a semaphore, and the barrier of a SparseCore's vector subcores.

use tilesim_isa::tpu::{
    Binary, Buffer, Compute, Dma, Indices, Indirect, Op, Peer, Ref, Space, Subcores,
};

use crate::mlir::{Attribute, Operation, Type, Value};
use crate::tpu::Lowered;
use crate::tpu::builder::Builder;
use crate::tpu::elementwise::LESS;
use crate::tpu::types::{CoreType, Element};

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub(super) fn subcore_synchronization(&mut self, op: &Operation) -> Lowered<bool> {
        match (op.name, &op.operands[..]) {
            (
                "tpu.enqueue_indirect_dma",
                &[source, target, indices, semaphore, ref ignored @ ..],
            ) => {
                let ignored = self.indices(ignored)?.pop();
                let (indices, scatters) = (self.row_indices(op, indices)?, self.scatters(source)?);
                let add = match self.own_reference(target)?.1.element {
                    _ if !op.attribute("add").is_some_and(Attribute::is_set) => None,
                    Some(element) if element.bits() == 32 => Some(element.addition()),
                    _ => return Err(self.unsupported("a DMA that adds elements of under 32 bits")),
                };
                let dma = Dma {
                    source: self.data(op, source)?,
                    target: self.data(op, target)?,
                    semaphore: self.own_semaphore(op, semaphore)?,
                    send_semaphore: None,
                    counts_bytes: self.counts_bytes(semaphore),
                    peer: Peer::default(),
                    indirect: Some(Indirect { indices, scatters, ignored, add }),
                };
                self.take_over(dma.target);
                self.emit(Op::DmaStart(Box::new(dma)));
            }
            ("tpu.wait_indirect_dma", &[semaphore, source, target]) => {
                let sized_by =
                    self.data(op, if self.scatters(source)? { source } else { target })?;
                let counts_bytes = self.counts_bytes(semaphore);
                let semaphore = self.own_semaphore(op, semaphore)?;
                self.emit(Op::DmaWait { semaphore, sized_by, counts_bytes });
            }
            ("tpu.enqueue_dma" | "tpu.wait_dma", &[source, target]) => {
                self.push(op, source, target)?
            }
            ("tpu.barrier", &[number]) => {
                if self.core != CoreType::VectorSubcore
                    || self.splats.get(&self.index(number)?) != Some(&0)
                {
                    return Err(
                        self.unsupported("a barrier other than number 0 of the vector subcores")
                    );
                }
                self.barrier();
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// The side of an indirect DMA that is in the subcore's own memory has no indices.
    fn scatters(&self, source: Value) -> Lowered<bool> {
        Ok(self.own_reference(source)?.1.space == Space::Vmem)
    }

    fn row_indices(&self, op: &Operation, value: Value) -> Lowered<Indices> {
        let (indices, element, rank) = if let Type::MemRef(_) = self.module.type_of(value) {
            let (reference, ty) = self.own_reference(value)?;
            (Indices::Memory(reference), ty.element, ty.shape.len())
        } else {
            let tile = self.tile(value)?;
            (Indices::Tile(tile.slot), Some(tile.ty.element), tile.ty.shape.len())
        };
        self.require(op, (element, rank) == (Some(Element::Int(32)), 1)).map(|()| indices)
    }

    fn lasting_semaphore(&mut self, name: &str) -> Ref {
        let result = self.unbound_reference();
        self.function.exposed.push(result);
        self.emit(Op::Allocate { result, buffer: Buffer::semaphore(name.into()) });
        result
    }

    /// A copy out of a subcore's VMEM needs no semaphore. Its wait then names no copy, and so is for all.
    fn push(&mut self, op: &Operation, source: Value, target: Value) -> Lowered {
        let (from, to) = (self.own_reference(source)?.1, self.own_reference(target)?.1);
        let is_push =
            from.space == Space::Vmem && to.space != Space::Vmem && from.static_shape().is_some();
        let Some(mut mesh) = self.mesh.filter(|_| is_push) else {
            return Err(
                self.unsupported("a DMA with `sem=None`, other than of a fixed size out of VMEM")
            );
        };
        let semaphore = *mesh.pushes.get_or_insert_with(|| self.lasting_semaphore("sem=None"));
        self.mesh = Some(mesh);
        let pending = if op.name == "tpu.wait_dma" {
            self.emit(Op::SemaphoreWait { semaphore, amount: mesh.pending });
            self.splat(0, 1)
        } else {
            let (source, target, peer) =
                (self.data(op, source)?, self.data(op, target)?, Peer::default());
            let dma = Dma {
                source,
                target,
                semaphore,
                send_semaphore: None,
                counts_bytes: false,
                peer,
                indirect: None,
            };
            self.emit(Op::DmaStart(Box::new(dma)));
            self.binary_with(Binary::AddInt, mesh.pending, 1)
        };
        self.emit(Op::Compute {
            result: mesh.pending,
            function: Compute::Copy,
            operands: vec![pending],
        });
        Ok(())
    }

    /// Each subcore signals the first, which then lets them all go.
    fn barrier(&mut self) {
        let Some(mut mesh) = self.mesh else { return };
        let [arrived, released] = *mesh
            .barrier
            .get_or_insert_with(|| [Subcores::BARRIER; 2].map(|name| self.lasting_semaphore(name)));
        self.mesh = Some(mesh);
        let (one, all) = (self.splat(1, 1), self.splat(mesh.subcores.vector, 1));
        let signal = |builder: &mut Self, semaphore: Ref, subcore: u32| {
            let peer = Peer { subcore: Some(builder.splat(subcore, 1)), ..Peer::default() };
            builder.emit(Op::SemaphoreSignal { semaphore, amount: one, peer });
        };
        signal(self, arrived, 0);
        let subcore = self.subcore_index();
        let is_first = self.binary(Binary::CompareSigned(LESS), subcore, one);
        let to_end = self.jump_ahead(Some(is_first));
        self.emit(Op::SemaphoreWait { semaphore: arrived, amount: all });
        (0..mesh.subcores.vector).for_each(|subcore| signal(self, released, subcore));
        self.land(to_end);
        self.emit(Op::SemaphoreWait { semaphore: released, amount: one });
    }
}
