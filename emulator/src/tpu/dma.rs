//! The DMA engine and semaphores, which kernels and the block pipeline share.

use tilesim_isa::SiteId;

use super::memory::Memory;
use super::view::View;
use crate::{Access, Fault, Kind, Proxy};

/// A DMA that is about to start.
#[derive(Clone, Copy)]
pub(super) struct Transfer<'v> {
    pub site: SiteId,
    pub by_pipeline: bool,
    pub source: &'v View,
    pub target: &'v View,
    pub semaphore: &'v View,
    pub send_semaphore: Option<&'v View>,
    /// What it adds to each semaphore.
    pub amount: i64,
    /// The core that it goes to, if the kernel named one.
    pub peer: Option<u32>,
}

/// Moves the data and signals the semaphores, all at once.
pub(super) fn start(memory: &mut Memory, core: u32, transfer: Transfer) -> Result<(), Fault> {
    let Transfer { site, source, target, semaphore, send_semaphore, amount, .. } = transfer;
    let (from, to) = (source.shape(), target.shape());
    if from != to || source.element_bits != target.element_bits {
        let message = format!(
            "a DMA from {from:?} elements of {} bits to {to:?} elements of {} bits",
            source.element_bits, target.element_bits
        );
        return Err(Fault::new(Kind::IllegalInstruction, message));
    }
    // A DMA may move an array's last tile whole, as `emit_pipeline` does.
    let clipped = [source, target].map(View::without_padding);
    let source = clipped[0].as_ref().unwrap_or(source);
    let target = clipped[1].as_ref().unwrap_or(target);
    memory.check_bounds(source, None, format_args!("a DMA's read"))?;
    memory.check_bounds(target, None, format_args!("a DMA's write"))?;
    for semaphore in send_semaphore.into_iter().chain([semaphore]) {
        memory.add_to_count(semaphore, amount)?;
    }
    if memory.probed.is_some() {
        memory.record_dma(core, &Transfer { source, target, ..transfer });
    }
    memory.check_dma(&Transfer { source, target, ..transfer });
    copy(memory, Access { proxy: Proxy::Async, site }, source, target)
}

/// What a DMA reads from the padding is poison, and what it writes there is lost.
fn copy(memory: &mut Memory, access: Access, source: &View, target: &View) -> Result<(), Fault> {
    let (from, to) = (source.shape(), target.shape());
    if from == to {
        return memory.copy(access, source, target);
    }
    memory.write_poison(access, target)?;
    let common = || from.iter().zip(&to).map(|(&from, &to)| (0, from.min(to), 1));
    memory.copy(access, &source.slice(common()), &target.slice(common()))
}

/// What a DMA into `target` adds to its semaphore, and what a wait for it takes.
pub(super) fn size(target: &View) -> i64 {
    target.bytes() as i64
}

pub(super) fn signal(
    memory: &mut Memory,
    site: SiteId,
    semaphore: &View,
    amount: i64,
) -> Result<(), Fault> {
    memory.add_to_count(semaphore, amount)?;
    memory.show(|probed| probed.record_signal(site, semaphore, amount));
    memory.check(|checker| checker.signal(site, semaphore, amount));
    Ok(())
}

/// Takes `amount` from the semaphore if it holds as much, and says whether it did.
pub(super) fn try_wait(memory: &mut Memory, semaphore: &View, amount: i64) -> Result<bool, Fault> {
    let passes = memory.count(semaphore)? >= amount;
    if passes {
        memory.add_to_count(semaphore, -amount)?;
        memory.show(|probed| probed.record_wait(semaphore, amount));
        memory.check(|checker| checker.wait(semaphore, amount));
    }
    Ok(passes)
}
