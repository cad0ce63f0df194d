//! `cp.async`, `st.async` and `red.async`. Each moves its data when it is issued.

use tilesim_isa::gpu::alu::AluOp;
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::thread_async::ThreadAsyncOp;
use tilesim_isa::gpu::{Address, LANES, Reg};

use super::atomic::update_in_place;
use super::{Port, mbarrier};
use crate::Fault;
use crate::gpu::events::{Event, Move, Observer, Places, Queue, Update};
use crate::gpu::machine::{Access, Issue, Pointer, Route, SharedPointer, illegal};
use crate::gpu::memory::Scattered;

pub fn execute(
    op: &ThreadAsyncOp,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let queue = Queue::ThreadCopies;
    match *op {
        ThreadAsyncOp::Copy { ref dst, ref src, bytes, read_bytes } => match bytes {
            4 => copy::<4>(dst, src, read_bytes, warp, port)?,
            8 => copy::<8>(dst, src, read_bytes, warp, port)?,
            _ => copy::<16>(dst, src, read_bytes, warp, port)?,
        },
        ThreadAsyncOp::CommitGroup => port.emit(Event::GroupCommitted { warp: warp.actor, queue }),
        ThreadAsyncOp::WaitGroup { newest_pending } => {
            port.emit(Event::GroupsAwaited { warp: warp.actor, queue, newest_pending })
        }
        ThreadAsyncOp::Arrive { ref mbarrier, counts } => {
            for lane in warp.lanes() {
                let access =
                    warp.access(Route::ThreadCopy).by_lanes(warp.alike(mbarrier.base, lane));
                let at = port.shared_pointer(warp, mbarrier, lane)?;
                if counts {
                    mbarrier::arrive_once(port, access, at)
                } else {
                    mbarrier::complete_bytes(port, access, at, 0)
                }?;
            }
        }
        ThreadAsyncOp::Store { ref src, ref dst, ref mbarrier, update } => warp
            .lanes()
            .try_for_each(|lane| store_and_signal(src, dst, mbarrier, update, lane, warp, port))?,
    }
    Ok(())
}

/// Each lane copies `N` bytes.
#[inline(never)]
fn copy<const N: usize>(
    dst: &Address,
    src: &Address,
    read_bytes: Reg,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let (targets, transfer) = (warp.registers.wide(dst.base), Transfer::weak(N as u8, N as u8));
    let places = port.scattered(warp.block, dst, &targets, warp.mask.lanes, transfer);
    let (by, mut data) = (warp.access(Route::ThreadCopy), [[0; N]; LANES]);
    let counts = warp.registers.words(read_bytes);
    let reading = |count: usize| {
        let has = |lane: usize| u32::from(counts[lane] == count as u32);
        warp.mask.lanes
            & match warp.registers.is_uniform(read_bytes) {
                true => has(0).wrapping_neg(),
                false => (0..LANES).fold(0, |lanes, lane| lanes | has(lane) << lane),
            }
    };
    // A mask makes a lane read all of its piece or nothing.
    if let (Some(to), readers) = (&places, reading(N))
        && readers | reading(0) == warp.mask.lanes
        && to.cover(to.lanes).is_disjoint
    {
        if readers == 0 {
            port.write_scattered(by, to, &data);
            return Ok(());
        } else if let Some(from) = &port.pieces(warp, src, readers, N) {
            port.read_pieces(by, from, &mut data);
            port.write_scattered(by, to, &data);
            port.moved(by, Move::CopyPieces { from, to });
            return Ok(());
        }
    }
    copy_by_lane::<N>(dst, src, read_bytes, places, warp, port)
}

fn copy_by_lane<const N: usize>(
    dst: &Address,
    src: &Address,
    read_bytes: Reg,
    places: Option<Scattered>,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let (by, mut data) = (warp.access(Route::ThreadCopy), [[0; N]; LANES]);
    port.moved(by, Move::StageNothing);
    for lane in warp.lanes() {
        let read_bytes = warp.word(read_bytes, lane);
        let Some(read) = data[lane].get_mut(..read_bytes as usize) else {
            return Err(illegal(format!(
                "a `cp.async` of {N} bytes cannot read {read_bytes} bytes from its source"
            )));
        };
        if !read.is_empty() {
            let from = port.pointer(warp, src, lane)?.aligned(N as u32, "a `cp.async`'s source")?;
            port.read(by.by_run(lane, N), from, read)?;
            port.moved(by, Move::StagePart { bytes: lane * N..lane * N + read.len(), from });
        }
    }
    let unstage = |lane: usize, to: SharedPointer| Move::Unstage {
        bytes: lane * N..(lane + 1) * N,
        to: to.into(),
    };
    if let Some(places) = places {
        port.write_scattered(by, &places, &data);
        for lane in warp.lanes() {
            port.moved(
                by,
                unstage(lane, SharedPointer { offset: places.offsets[lane], ..places.lowest }),
            );
        }
        return Ok(());
    }
    warp.lanes().try_for_each(|lane| {
        let dst =
            port.shared_pointer(warp, dst, lane)?.aligned(N as u32, "a `cp.async`'s target")?;
        port.write(by.by_run(lane, N), dst.into(), &data[lane])?;
        port.moved(by, unstage(lane, dst));
        Ok(())
    })
}

fn store_and_signal(
    src: &[Reg],
    dst: &Address,
    mbarrier: &Address,
    update: Option<AluOp>,
    lane: usize,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let size = 4 * src.len() as u8;
    let dst =
        port.shared_pointer(warp, dst, lane)?.aligned(size.into(), "an asynchronous store")?;
    let mbarrier = port.shared_pointer(warp, mbarrier, lane)?;
    if dst.block != mbarrier.block {
        return Err(illegal(format!(
            "a store into block {} of the cluster cannot signal an mbarrier in block {}",
            dst.block, mbarrier.block
        )));
    }
    if port.blocks() == 1 {
        return Err(illegal("`st.async` and `red.async` need a cluster of several blocks"));
    }
    let route = Route::Posted { block: mbarrier.block as u8, offset: mbarrier.offset };
    let access = Access { atomic: update.is_some(), ..warp.access(route) }.by_lanes(1 << lane);
    let (dst, bytes) = (Pointer::from(dst), warp.registers.bytes(src, lane));
    if let Some(op) = update {
        let (values, operands) = ([u64::from_le_bytes(bytes.as_chunks().0[0]); 2], [src; 2]);
        let update = Update { op, lane, at: dst, size: size.into(), values, operands, dst: None };
        update_in_place(port, access, &update)?;
    } else {
        port.write(access, dst, &bytes[..size.into()])?;
        let (lanes, to) = (1 << lane, Places::Same(dst));
        port.moved(access, Move::Store { src, lanes, to, bytes: size.into() });
    }
    mbarrier::complete_bytes(port, access, mbarrier, size.into())
}
