//! `tcgen05.alloc`, `tcgen05.dealloc` and `tcgen05.relinquish_alloc_permit` (9.7.16.7.1).

use tilesim_isa::gpu::tcgen05::TMEM_COLUMNS;
use tilesim_isa::gpu::{Address, LANES, Reg};

use super::peer;
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Collective, Flow, Issue, Route, Wait, illegal};
use crate::gpu::memory::{Memory, Rendezvous};
use crate::gpu::units::Port;
use crate::{Actor, Fault, Party};

pub fn allocate(
    result: &Address,
    columns: Reg,
    paired: bool,
    exclusive: bool,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    with_peer(Collective::Alloc, paired, warp, port, |port| {
        let (block, count, by) =
            (warp.block, column_count(warp, columns, exclusive)?, warp.access(Route::Generic));
        let result = port
            .shared_pointer(warp, result, warp.first_lane())?
            .aligned(4, "`tcgen05.alloc`'s result")?;
        let allocator = port.tmem_allocator(block);
        if let Some(relinquished) = allocator.relinquished.clone() {
            return Err(illegal(
                "the block allocates tensor memory after relinquishing its permit",
            )
            .with_other(relinquished)
            .with_help("relinquish the permit only after the block's last `tcgen05.alloc`"));
        }
        let Some(address) = allocator.allocate(count, exclusive, by) else {
            return Ok(Flow::Blocked(Wait::TmemColumns(count)));
        };
        port.write(by, result.into(), &address.to_le_bytes())?;
        port.emit(Event::TmemAllocated { by, block, columns: address..address + count, paired });
        Ok(Flow::Next)
    })
}

pub fn free(
    address: Reg,
    columns: Reg,
    paired: bool,
    exclusive: bool,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    with_peer(Collective::Dealloc, paired, warp, port, |port| {
        let (column, count) = (
            warp.agreed(address, "the address to free")? as u32,
            column_count(warp, columns, exclusive)?,
        );
        let (block, by) = (warp.block, warp.access(Route::TmemRelease));
        let party = party(port, warp, "frees the columns");
        port.tmem_allocator(block).free(column, count, exclusive, party)?;
        port.emit(Event::TmemFreed { by, block, columns: column..column + count, paired });
        Ok(Flow::Next)
    })
}

pub fn relinquish(
    paired: bool,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    with_peer(Collective::Relinquish, paired, warp, port, |port| {
        let party = party(port, warp, "relinquishes the permit");
        port.tmem_allocator(warp.block).relinquished.get_or_insert(party);
        Ok(Flow::Next)
    })
}

/// Each block of a pair does its `own` part, and then waits for the other. A chip may or may not
/// wait (9.7.16.5), so a kernel that cannot afford to hangs only now and then.
fn with_peer<'a, O: Observer>(
    collective: Collective,
    paired: bool,
    warp: &Issue,
    port: &mut Port<'a, O>,
    own: impl FnOnce(&mut Port<'a, O>) -> Result<Flow, Fault>,
) -> Result<Flow, Fault> {
    require_whole_warp(port, warp, collective)?;
    if !paired {
        return own(port);
    }
    let (peer, which) = (peer(port, warp)?, collective as usize);
    let is_own = |waiter: &(u32, u64)| waiter.0 == warp.actor;
    if !port.tmem_allocator(warp.block).rendezvous[which].waiting.iter().any(is_own) {
        if let blocked @ Flow::Blocked(_) = own(port)? {
            return Ok(blocked);
        }
        let Rendezvous { arrivals, waiting } =
            &mut port.tmem_allocator(warp.block).rendezvous[which];
        *arrivals += 1;
        waiting.push((warp.actor, *arrivals));
    }
    let matched = port.tmem_allocator(peer).rendezvous[which].arrivals;
    let waiting = &mut port.tmem_allocator(warp.block).rendezvous[which].waiting;
    waiting.retain(|waiter| !is_own(waiter) || waiter.1 > matched);
    Ok(if waiting.iter().any(is_own) { Flow::Blocked(Wait::Peer(collective)) } else { Flow::Next })
}

fn require_whole_warp(memory: &Memory, warp: &Issue, collective: Collective) -> Result<(), Fault> {
    let threads =
        (memory.program.shape.threads_per_block() as usize - warp.index * LANES).min(LANES);
    match (u32::MAX >> (LANES - threads)) & !warp.live {
        0 => Ok(()),
        exited => Err(illegal(format!(
            "`{}` needs the whole warp, but lanes {exited:#010x} have exited",
            collective.opcode()
        ))
        .with_help("let no lane of this warp return before it")),
    }
}

fn column_count(warp: &Issue, columns: Reg, exclusive: bool) -> Result<u32, Fault> {
    match warp.agreed(columns, "the number of columns")? as u32 {
        count @ 32..=TMEM_COLUMNS if count.is_power_of_two() => Ok(count),
        count @ 32..=TMEM_COLUMNS if exclusive && count.is_multiple_of(32) => Ok(count),
        count if exclusive => Err(illegal(format!(
            "an exclusive allocation has a multiple of 32 columns, up to {TMEM_COLUMNS}, not {count}"
        ))),
        count => Err(illegal(format!(
            "tensor memory comes in powers of two from 32 to {TMEM_COLUMNS} columns, not {count}"
        ))),
    }
}

fn party(memory: &Memory, warp: &Issue, action: &str) -> Party {
    Party {
        site: memory.program.sites[warp.site].clone(),
        actor: Actor::Warp { block: warp.block_id, warp: warp.index as u32 },
        action: action.to_owned(),
    }
}
