//! The DMA engine and semaphores, which kernels and the block pipeline share.

use tilesim_isa::SiteId;

use super::check::Transfer;
use super::memory::Memory;
use super::view::View;
use crate::{Access, Fault, Kind, Proxy};

/// Moves the data at once, and adds its size in bytes to `semaphore`.
pub(super) fn start(
    memory: &mut Memory,
    core: u32,
    site: SiteId,
    by_pipeline: bool,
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
    // A DMA may move an array's last tile whole, as `emit_pipeline` does.
    let (bytes, clipped) = (size(target), [source, target].map(View::without_padding));
    let source = clipped[0].as_ref().unwrap_or(source);
    let target = clipped[1].as_ref().unwrap_or(target);
    memory.check_bounds(source, None, format_args!("a DMA's read"))?;
    memory.check_bounds(target, None, format_args!("a DMA's write"))?;
    signal(memory, semaphore, bytes)?;
    memory.check_dma(&Transfer { site, by_pipeline, source, target, semaphore, bytes });
    copy(memory, Access { actor: core, proxy: Proxy::Async, site }, source, target)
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
    if count >= amount {
        memory.check(|checker| checker.wait(semaphore, amount));
    }
    Ok((count < amount).then_some(count))
}
