//! Semaphores that one kernel hands to the next, as inputs and outputs that hold their counts.

use std::collections::BTreeMap;

use tilesim_isa::tpu::{Buffer, Operand};

use super::Context;
use crate::Fault;
use crate::handover::Semaphore;
use crate::tpu::events::{Event, Observer};
use crate::tpu::memory::{Memory, View};
use crate::tpu::units::{Bus, dma};

pub(super) struct Handover {
    pub semaphores: View,
    /// The operand's counts, in one row.
    counts: View,
    /// Whether the next kernel gets to see the counts.
    is_output: bool,
}

impl Handover {
    /// An input and the output that it is aliased to are the same semaphores.
    pub fn receive(
        context: Context,
        (operand, buffer): (Operand, &Buffer),
        earlier: &[Handover],
        bus: &mut Bus<impl Observer>,
    ) -> Result<Handover, Fault> {
        let is_split = context.grid.has_parallel_axis() || context.topology.subcores.is_some();
        if context.topology.cores_per_device > 1 && is_split {
            return Err(Fault::unsupported("a semaphore operand of a kernel on two cores"));
        }
        let (length, words) =
            (buffer.shape.iter().product(), Buffer { element_bits: 32, ..buffer.clone() });
        let counts = bus.memory.operand(context.device(), operand, &words, &[length]);
        let is_output = match operand {
            Operand::Input(input) => context.program.aliases.iter().any(|pair| pair.0 == input),
            Operand::Output(_) => true,
        };
        if let Some(alias) = earlier.iter().find(|one| one.counts.allocation == counts.allocation) {
            return Ok(Handover { semaphores: alias.semaphores.clone(), counts, is_output });
        }
        let new = Handover { semaphores: bus.allocate(context.core, buffer)?, counts, is_output };
        if matches!(operand, Operand::Input(_)) && is_first_core(context) {
            for (semaphore, count) in new.each().zip(new.read(&bus.memory)?) {
                let site = context.program.call_site;
                dma::signal(bus, site, &semaphore, (count as i32).into())?;
            }
        }
        if is_first_core(context) {
            bus.emit(Event::TakenOver { semaphores: &new.semaphores, counts: &new.counts });
        }
        Ok(new)
    }

    /// Adds its counts to `left`, since even an input is the same semaphore in a later kernel.
    pub fn pass_on(
        &self,
        context: Context,
        bus: &mut Bus<impl Observer>,
        left: &mut BTreeMap<Semaphore, i64>,
    ) -> Result<(), Fault> {
        if !is_first_core(context) {
            return Ok(());
        }
        let mut words = Vec::new();
        for (element, semaphore) in self.each().enumerate() {
            let count = bus.memory.count(&semaphore)?;
            left.insert((self.counts.allocation.0, element), count);
            words.push(count as u32);
        }
        bus.emit(Event::HandedOver(&self.semaphores));
        if self.is_output { bus.memory.write(&self.counts, &words, None) } else { Ok(()) }
    }

    fn each(&self) -> impl Iterator<Item = View> + use<> {
        let (length, id) = (self.counts.elements(), self.semaphores.allocation);
        let row = View::dense(id, &[length], Buffer::SEMAPHORE_BITS);
        (0..length as i64).map(move |at| row.slice([(at, 1, 1)]))
    }

    fn read(&self, memory: &Memory) -> Result<Vec<u32>, Fault> {
        let mut counts = vec![0; self.counts.elements() as usize];
        memory.read(&self.counts, &mut counts).map(|()| counts)
    }
}

fn is_first_core(context: Context) -> bool {
    context.topology.within_device(context.core) == 0
}
