//! DMAs and semaphores, within a core and between cores.

use tilesim_isa::tpu::{Dma, Op, Peer, Ref, Space};

use super::Lowered;
use super::builder::Builder;
use super::types::CoreType;
use crate::mlir::{Operation, Type, Value};

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub fn synchronization(&mut self, op: &Operation) -> Lowered<bool> {
        match op.name {
            "tpu.enqueue_dma" => self.start_dma(op)?,
            "tpu.wait_dma" | "tpu.wait_dma2" => self.await_dma(op)?,
            "tpu.sem_signal" => {
                let [&[semaphore], &[amount], ref peer @ ..] = self.segments(op)?[..] else {
                    return Err(self.malformed(op));
                };
                let peer = self.peer(op, peer, semaphore)?;
                let semaphore = self.semaphore(op, semaphore)?;
                self.expose(peer, &[semaphore]);
                self.emit(Op::SemaphoreSignal { semaphore, amount: self.index(amount)?, peer });
            }
            "tpu.sem_wait" => {
                let [semaphore, amount] = op.operands[..] else { return Err(self.malformed(op)) };
                let (semaphore, amount) = (self.own_semaphore(op, semaphore)?, self.index(amount)?);
                self.emit(Op::SemaphoreWait { semaphore, amount });
            }
            "tpu.sem_read" => {
                let [semaphore] = op.operands[..] else { return Err(self.malformed(op)) };
                let (semaphore, result) = (self.own_semaphore(op, semaphore)?, self.new_slot(1));
                self.emit(Op::SemaphoreRead { result, semaphore });
                self.bind(self.result(op)?, result)?;
            }
            "tpu.sem_barrier" => {
                let value = self.result(op)?;
                match self.function.barrier {
                    Some(barrier) => self.bind_reference(value, barrier),
                    None => self.function.barrier = Some(self.new_reference(value)),
                }
                self.require(op, self.reference(value)?.1.shape.is_empty())?;
                self.semaphore(op, value)?;
            }
            "tpu.device_id" => {
                let result = self.new_slot(1);
                self.emit(Op::DeviceId { result });
                self.bind(self.result(op)?, result)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn start_dma(&mut self, op: &Operation) -> Lowered {
        let (source, sent, target, landed, peer) = match self.segments(op)?[..] {
            [&[source], sent, &[target], &[landed], ref peer @ ..] => {
                (source, sent, target, landed, self.peer(op, peer, landed)?)
            }
            [_, _, _, [], ..] => return Err(self.unsupported("this DMA with `sem=None`")),
            _ => return Err(self.malformed(op)),
        };
        self.own_reference(source)?;
        let [to, semaphore] = [self.reference(target)?.1, self.reference(landed)?.1];
        if matches!(to.space, Space::Vmem | Space::Smem)
            && to.owner.unwrap_or(self.core) != semaphore.owner.unwrap_or(self.core)
        {
            return Err(self.unsupported("a DMA to one kind of subcore that signals another"));
        }
        let dma = Dma {
            source: self.data(op, source)?,
            target: self.data(op, target)?,
            semaphore: self.semaphore(op, landed)?,
            send_semaphore: sent.first().map(|&sent| self.own_semaphore(op, sent)).transpose()?,
            counts_bytes: self.counts_bytes(landed),
            peer,
            indirect: None,
        };
        if sent.iter().any(|&sent| self.counts_bytes(sent) != dma.counts_bytes) {
            return Err(self.unsupported("a DMA with two kinds of semaphore"));
        }
        if self.take_over(dma.target) && dma.peer.is_named() {
            return Err(self.unsupported("a remote DMA into a `RefUnion`"));
        }
        self.expose(dma.peer, &[dma.target, dma.semaphore]);
        self.emit(Op::DmaStart(Box::new(dma)));
        Ok(())
    }

    /// A wait is always on the core's own semaphore, whichever peer it names.
    fn await_dma(&mut self, op: &Operation) -> Lowered {
        let awaits_source = op.attribute("wait_target").is_some_and(|flag| !flag.is_set());
        let (semaphore, sized_by) = match (op.name, &self.segments(op)?[..]) {
            ("tpu.wait_dma2", [[semaphore], _, [target], ..]) => (*semaphore, *target),
            ("tpu.wait_dma", [[source], [sent], ..]) if awaits_source => (*sent, *source),
            ("tpu.wait_dma", [_, _, [target], [landed], ..]) if !awaits_source => {
                (*landed, *target)
            }
            _ => return Err(self.malformed(op)),
        };
        let (counts_bytes, sized_by) = (self.counts_bytes(semaphore), self.data(op, sized_by)?);
        let semaphore = self.own_semaphore(op, semaphore)?;
        self.emit(Op::DmaWait { semaphore, sized_by, counts_bytes });
        Ok(())
    }

    /// The type of the `semaphore` that it signals says what kind of core it is.
    fn peer(&self, op: &Operation, segments: &[&[Value]], semaphore: Value) -> Lowered<Peer> {
        let index = |values: &[Value]| values.first().map(|&value| self.index(value)).transpose();
        let (device, core, subcore) = match *segments {
            [device, core] => (index(device)?, index(core)?, None),
            [device, core, subcore] => (index(device)?, index(core)?, index(subcore)?),
            _ => return Err(self.malformed(op)),
        };
        let owner = self.reference(semaphore)?.1.owner.unwrap_or(self.core);
        let is_scalar = owner == CoreType::ScalarSubcore && owner != self.core;
        match (owner == CoreType::VectorSubcore, subcore) {
            (true, None) if owner != self.core || core.is_some() => {
                Err(self.unsupported("a DMA or a signal that does not name its vector subcore"))
            }
            (false, Some(_)) => Err(self.malformed(op)),
            _ => Ok(Peer { device, core, subcore, is_scalar }),
        }
    }

    /// Notes the buffers behind references that are used on another core.
    pub fn expose(&mut self, peer: Peer, references: &[Ref]) {
        for reference in references.iter().filter(|_| peer.is_named()) {
            let root = self.roots[reference.0];
            if !self.function.exposed.contains(&root) {
                self.function.exposed.push(root);
            }
        }
    }

    pub fn data(&self, op: &Operation, value: Value) -> Lowered<Ref> {
        let (reference, ty) = self.reference(value)?;
        self.require(op, ty.element.is_some()).map(|()| reference)
    }

    fn semaphore(&self, op: &Operation, value: Value) -> Lowered<Ref> {
        let (reference, ty) = self.reference(value)?;
        self.require(op, ty.element.is_none() && ty.shape.iter().all(|&size| size == Some(1)))?;
        Ok(reference)
    }

    pub fn own_semaphore(&self, op: &Operation, value: Value) -> Lowered<Ref> {
        self.own_reference(value).and_then(|_| self.semaphore(op, value))
    }

    pub fn counts_bytes(&self, semaphore: Value) -> bool {
        matches!(self.module.type_of(semaphore), Type::MemRef(memref)
            if *memref.element == Type::Other("!tpu.dma_semaphore"))
    }
}
