//! The DMA engine and semaphores, which kernels and the block pipeline share.

use tilesim_isa::SiteId;

use super::memory::Memory;
use super::view::View;
use crate::{Access, Fault, Kind, Proxy};

/// Moves the data at once, and adds its size in bytes to `semaphore`.
pub(super) fn start(
    memory: &mut Memory,
    core: u32,
    site: SiteId,
    [source, target, semaphore]: [&View; 3],
) -> Result<(), Fault> {
    let (from, to) = (source.shape(), target.shape());
    if from != to || source.element_bits != target.element_bits {
        let message = format!(
            "a DMA from {from:?} elements of {} bits to {to:?} elements of {} bits",
            source.element_bits, target.element_bits
        );
        return Err(Fault::new(Kind::IllegalInstruction, message));
    }
    memory.copy(Access { actor: core, proxy: Proxy::Async, site }, source, target)?;
    signal(memory, semaphore, size(target))
}

/// What a DMA into `target` adds to its semaphore, and what a wait for it takes.
pub(super) fn size(target: &View) -> i64 {
    target.bytes() as i64
}

pub(super) fn signal(memory: &mut Memory, semaphore: &View, amount: i64) -> Result<(), Fault> {
    memory.update_count(semaphore, |count| count.saturating_add(amount)).map(drop)
}

/// Takes `amount` from the semaphore. If it holds less, takes nothing and returns what it holds.
pub(super) fn try_wait(
    memory: &mut Memory,
    semaphore: &View,
    amount: i64,
) -> Result<Option<i64>, Fault> {
    let take = |count: i64| if count < amount { count } else { count.saturating_sub(amount) };
    let count = memory.update_count(semaphore, take)?;
    Ok((count < amount).then_some(count))
}
