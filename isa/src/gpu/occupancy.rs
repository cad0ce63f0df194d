//! How many blocks a multiprocessor holds, by the rules of `cuda_occupancy.h`.

use super::LANES;
use super::address::DYNAMIC_SHARED_START;
use crate::target::Gpu;

/// A multiprocessor has so many parts, and a warp takes all its registers from one of them.
const PARTITIONS: u32 = 4;
const REGISTERS_PER_PARTITION: u32 = 1 << 14;
const REGISTER_GRANULE: u32 = 256;
const SHARED_GRANULE: u32 = 128;

pub const REGISTERS_PER_MULTIPROCESSOR: u32 = PARTITIONS * REGISTERS_PER_PARTITION;

/// How many warps fit the register file, if each thread takes so many.
pub fn warps_by_registers(registers: u32) -> u32 {
    let of_warp = (registers.max(1) * LANES as u32).next_multiple_of(REGISTER_GRANULE);
    REGISTERS_PER_PARTITION / of_warp * PARTITIONS
}

/// An upper bound, unless the `registers` of a thread are known.
pub fn resident_blocks(chip: &Gpu, threads: u32, shared_bytes: u32, registers: Option<u32>) -> u32 {
    if threads > chip.threads_per_block || shared_bytes > chip.smem_bytes_per_block {
        return 0;
    }
    let warps = threads.max(1).div_ceil(LANES as u32);
    let by_threads = chip.threads_per_multiprocessor / LANES as u32 / warps;
    let shared = (shared_bytes + DYNAMIC_SHARED_START).next_multiple_of(SHARED_GRANULE);
    let by_memory = chip.smem_bytes_per_multiprocessor / shared;
    let by_registers = registers.map_or(u32::MAX, |it| warps_by_registers(it) / warps);
    by_threads.min(by_memory).min(by_registers).min(chip.blocks_per_multiprocessor)
}
