//! What threads allocate as they run: `alloca`, and the frames of recursive calls.
//!
//! An address has its allocation's serial number, so it is held to that one's bounds and lifetime.

use std::ops::Range;

use tilesim_isa::gpu::address::{STACK_END, split_stack, stack_address};

use super::shared::out_of_bounds;
use crate::gpu::machine::illegal;
use crate::{AccessKind, Fault, Kind, POISON};

/// What CUDA gives a thread at most.
const MAX_THREAD_BYTES: u64 = 512 << 10;
const MAX_CLUSTER_BYTES: u64 = 128 << 20;
const MAX_RESIDENT_BYTES: u64 = 2 << 30;
/// So the records of allocations take no more than the allocations do.
const LEAST_BYTES: u64 = 16;

#[derive(Clone, Copy)]
struct Allocation {
    offset: u32,
    bytes: u32,
    serial: u8,
    holds_registers: bool,
}

#[derive(Default)]
struct Stack {
    /// The latest and lowest comes last.
    allocations: Vec<Allocation>,
    /// Those just below [`STACK_END`].
    bytes: Vec<u8>,
    serial: u8,
}

#[derive(Default)]
pub struct Stacks {
    /// By the thread's number in the cluster, up to the last that has allocated anything.
    threads: Vec<Stack>,
    /// For each thread.
    limit: u64,
    /// Of all threads together.
    bytes: u64,
}

impl Stacks {
    /// Shares the host's memory out among the `threads` of each of some resident `clusters`.
    pub fn new(threads: u64, clusters: u64) -> Stacks {
        let of_cluster = MAX_CLUSTER_BYTES.min(MAX_RESIDENT_BYTES / clusters.max(1));
        Stacks { limit: MAX_THREAD_BYTES.min(of_cluster / threads.max(1)), ..Stacks::default() }
    }

    /// Whether a local address is one of theirs.
    #[inline]
    pub(super) fn have(&self, address: u32) -> bool {
        !self.threads.is_empty() && split_stack(address).is_some()
    }

    fn allocations(&self, thread: usize) -> &[Allocation] {
        self.threads.get(thread).map_or(&[], |stack| &stack.allocations)
    }

    /// The stack pointer: the address of the latest allocation.
    pub fn pointer(&self, thread: usize) -> u32 {
        let latest = self.allocations(thread).last();
        latest.map_or(stack_address(0, STACK_END), |it| stack_address(it.serial, it.offset))
    }

    pub fn allocate(
        &mut self,
        thread: usize,
        bytes: u64,
        alignment: u32,
        holds_registers: bool,
    ) -> Result<u32, Fault> {
        let top = self.allocations(thread).last().map_or(STACK_END, |it| it.offset);
        let offset =
            u64::from(top).saturating_sub(bytes.max(LEAST_BYTES)) as u32 & !(alignment - 1);
        let (depth, limit) = ((STACK_END - offset) as usize, self.limit);
        if depth as u64 > limit {
            let message =
                format!("the thread's stack overflows: it may have {limit} bytes in this launch");
            return Err(Fault::new(Kind::ResourceLimit, message)
                .with_help("end the recursion sooner, or keep less on the stack"));
        }
        self.threads.resize_with(self.threads.len().max(thread + 1), Stack::default);
        let stack = &mut self.threads[thread];
        if depth > stack.bytes.len() {
            let more = depth.next_power_of_two().min(limit as usize) - stack.bytes.len();
            self.bytes += more as u64;
            crate::host::require_room(2 * self.bytes, "stacks")?;
            stack.bytes.splice(0..0, std::iter::repeat_n(POISON, more));
        }
        stack.serial = stack.serial.wrapping_add(1);
        let (bytes, serial) = (bytes as u32, stack.serial);
        stack.allocations.push(Allocation { offset, bytes, serial, holds_registers });
        Ok(stack_address(serial, offset))
    }

    /// Releases all that has been allocated since the stack pointer was `pointer`.
    pub fn restore(&mut self, thread: usize, pointer: u64) -> Result<(), Fault> {
        while u64::from(self.pointer(thread)) != pointer {
            self.release(thread, false)?;
        }
        Ok(())
    }

    /// Releases the latest allocation, which must be of that kind.
    pub fn release(&mut self, thread: usize, holds_registers: bool) -> Result<(), Fault> {
        let is_it = |it: &mut Allocation| it.holds_registers == holds_registers;
        match self.threads.get_mut(thread).and_then(|stack| stack.allocations.pop_if(is_it)) {
            Some(_) => Ok(()),
            None => Err(illegal("the stack pointer is restored to a value that it has not had in this call")
                .with_help("give `stackrestore` the unchanged result of a `stacksave` whose memory is still there")),
        }
    }

    /// Checks an access of `count` bytes, and returns their place among the thread's.
    pub(super) fn admit(
        &self,
        thread: usize,
        address: u32,
        count: usize,
        kind: AccessKind,
    ) -> Result<Range<usize>, Fault> {
        let ((serial, offset), all) =
            (split_stack(address).unwrap_or_default(), self.allocations(thread));
        let around = all.get(all.partition_point(|it| i64::from(it.offset) > offset));
        let nearest = || {
            let namesakes = all.iter().filter(|it| it.serial == serial);
            namesakes.min_by_key(|it| offset.abs_diff(it.offset.into()))
        };
        let Some(own) = around.filter(|it| it.serial == serial).or_else(nearest) else {
            let message =
                format!("a {kind} of {count} bytes goes to stack memory that has been released");
            return Err(Fault::new(Kind::OutOfBounds, message)
                .with_help("it lasts only until its function returns, or until `stackrestore`"));
        };
        let within = offset - i64::from(own.offset);
        if within < 0 || within + count as i64 > own.bytes.into() {
            return Err(out_of_bounds(
                "an allocation on the stack",
                own.bytes,
                within,
                count,
                kind,
            )
            .with_help(
                "keep the index within it: on a chip, it reaches the thread's other variables",
            ));
        }
        let start = self.threads[thread].bytes.len() + offset as usize - STACK_END as usize;
        Ok(start..start + count)
    }

    pub(super) fn bytes(&self, thread: usize) -> &[u8] {
        &self.threads[thread].bytes
    }

    pub(super) fn bytes_mut(&mut self, thread: usize) -> &mut [u8] {
        &mut self.threads[thread].bytes
    }
}
