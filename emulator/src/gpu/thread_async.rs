//! `cp.async`, `st.async` and `red.async`. Each moves its data when it is issued.

use tilesim_isa::gpu::alu::AluOp;
use tilesim_isa::gpu::thread_async::ThreadAsyncOp;
use tilesim_isa::gpu::{Address, Reg};

use super::access::{Access, Route};
use super::definedness::Taint;
use super::illegal;
use super::memory::Pointer;
use super::order::Order;
use super::step::Step;
use crate::Fault;

impl Step<'_, '_> {
    pub(super) fn thread_async(&mut self, op: &ThreadAsyncOp) -> Result<(), Fault> {
        match *op {
            ThreadAsyncOp::Copy { ref dst, ref src, bytes, read_bytes } => {
                self.lanes().try_for_each(|lane| self.copy(dst, src, bytes, read_bytes, lane))?
            }
            ThreadAsyncOp::CommitGroup => self.tell(Order::commit_thread_copies),
            ThreadAsyncOp::WaitGroup { newest_pending } => {
                self.tell(|order, warp| order.await_thread_copies(warp, newest_pending))
            }
            ThreadAsyncOp::Arrive { ref mbarrier, counts } => {
                let access = self.access(Route::ThreadCopy);
                for lane in self.lanes() {
                    let at = self.shared_pointer(mbarrier, lane)?;
                    if counts {
                        self.arrive_once(access, at)
                    } else {
                        self.complete_bytes(access, at, 0)
                    }?;
                }
            }
            ThreadAsyncOp::Store { ref src, ref dst, ref mbarrier, update } => self
                .lanes()
                .try_for_each(|lane| self.store_and_signal(src, dst, mbarrier, update, lane))?,
        }
        self.tell(Order::tick);
        Ok(())
    }

    fn copy(
        &mut self,
        dst: &Address,
        src: &Address,
        bytes: u8,
        read_bytes: Reg,
        lane: usize,
    ) -> Result<(), Fault> {
        let (access, read_bytes) = (self.access(Route::ThreadCopy), self.word(read_bytes, lane));
        let data = &mut [0; 16][..bytes.into()];
        let Some(read) = data.get_mut(..read_bytes as usize) else {
            return Err(illegal(format!("a `cp.async` of {bytes} bytes cannot read {read_bytes}")));
        };
        if !read.is_empty() {
            let src = self.pointer(src, lane)?.aligned(bytes.into(), "a `cp.async`'s source")?;
            self.memory.read(access, src, read)?;
        }
        let dst = self.shared_pointer(dst, lane)?;
        self.memory.write(access, dst.aligned(bytes.into(), "a `cp.async`'s target")?.into(), data)
    }

    fn store_and_signal(
        &mut self,
        src: &[Reg],
        dst: &Address,
        mbarrier: &Address,
        update: Option<AluOp>,
        lane: usize,
    ) -> Result<(), Fault> {
        let size = 4 * src.len() as u8;
        let dst = self.shared_pointer(dst, lane)?.aligned(size.into(), "an asynchronous store")?;
        let mbarrier = self.shared_pointer(mbarrier, lane)?;
        if dst.block != mbarrier.block {
            return Err(illegal(format!(
                "a store into block {} of the cluster cannot signal an mbarrier in block {}",
                dst.block, mbarrier.block
            )));
        }
        if self.memory.blocks() == 1 {
            return Err(illegal("`st.async` and `red.async` need a cluster of several blocks"));
        }
        let route = Route::Posted { block: mbarrier.block as u8, offset: mbarrier.offset };
        let access = Access { atomic: update.is_some(), ..self.access(route) };
        let (dst, bytes) = (Pointer::from(dst), self.registers.bytes(src, lane));
        if let Some(update) = update {
            let value = u64::from_le_bytes(bytes.as_chunks().0[0]);
            let operand = (value, Taint::of_words(&self.registers.taints, src, lane));
            self.update_in_place(access, dst, size, update, [operand; 2])?;
        } else {
            self.memory.write(access, dst, &bytes[..size.into()])?;
            self.follow_store(src, lane, dst, size);
        }
        self.complete_bytes(access, mbarrier, size.into())
    }
}
