//! The DMA engine and semaphores, which kernels and the block pipeline share.

use tilesim_isa::SiteId;

use super::Bus;
use crate::tpu::events::{Event, Observer, Transfer};
use crate::tpu::memory::{Memory, View, lanes_for};
use crate::{Fault, Kind, POISON};

/// Moves the data and signals the semaphores, all at once unless the schedule delays the signals.
pub(in crate::tpu) fn start(bus: &mut Bus<impl Observer>, transfer: Transfer) -> Result<(), Fault> {
    let Transfer { source, target, .. } = transfer;
    let (from, to) = (source.shape(), target.shape());
    if from != to || source.element_bits != target.element_bits {
        let message = format!(
            "a DMA from {from:?} elements of {} bits to {to:?} elements of {} bits",
            source.element_bits, target.element_bits
        );
        return Err(Fault::new(Kind::IllegalInstruction, message));
    }
    // A DMA may move an array's last tile whole, as `emit_pipeline` does.
    let clipped = [source.without_padding(false), target.without_padding(true)];
    let source = clipped[0].as_ref().unwrap_or(source);
    let target = clipped[1].as_ref().unwrap_or(target);
    bus.memory.check_bounds(source, None, "a DMA's read")?;
    bus.memory.check_bounds(target, None, "a DMA's write")?;
    take_off(bus, &Transfer { source, target, ..transfer })?;
    copy(&mut bus.memory, source, target)
}

/// Signals the semaphores of a DMA that is within its bounds. Its data must move next.
pub(super) fn take_off(bus: &mut Bus<impl Observer>, transfer: &Transfer) -> Result<(), Fault> {
    let &Transfer { semaphore, send_semaphore, amount, .. } = transfer;
    for semaphore in send_semaphore.into_iter().chain([semaphore]) {
        bus.memory.check_bounds(semaphore, None, "a use")?;
        if transfer.pipeline.is_some() || !bus.delays.hold(semaphore, amount, &mut bus.memory) {
            bus.memory.add_to_count(semaphore, amount)?;
        }
    }
    bus.emit(Event::DmaStarted(transfer));
    Ok(())
}

/// What a DMA reads from the padding is poison, and what it writes there is lost.
fn copy(memory: &mut Memory, source: &View, target: &View) -> Result<(), Fault> {
    let Some([from, to]) = source.common_part(target) else { return memory.copy(source, target) };
    memory.write(target, &lanes_for(target, u32::from_le_bytes([POISON; 4]))?, None)?;
    memory.copy(&from, &to)
}

/// What a DMA into `target` adds to its semaphore, and what a wait for it takes.
pub(in crate::tpu) fn size(target: &View) -> i64 {
    target.bytes() as i64
}

pub(in crate::tpu) fn signal(
    bus: &mut Bus<impl Observer>,
    site: SiteId,
    semaphore: &View,
    amount: i64,
) -> Result<(), Fault> {
    bus.memory.add_to_count(semaphore, amount)?;
    bus.emit(Event::Signalled { site, semaphore, amount });
    Ok(())
}

/// Takes `amount` from the semaphore if it holds as much, and says whether it did.
pub(in crate::tpu) fn try_wait(
    bus: &mut Bus<impl Observer>,
    site: Option<SiteId>,
    semaphore: &View,
    amount: i64,
) -> Result<bool, Fault> {
    let passes = bus.memory.count(semaphore)? >= amount;
    if passes {
        bus.memory.add_to_count(semaphore, -amount)?;
        bus.emit(Event::Awaited { site, semaphore, amount });
    }
    Ok(passes)
}
