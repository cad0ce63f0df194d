//! What a GPU says of itself. The limits are those of the programming guide's "Compute Capabilities".

use tilesim_isa::Target;
use tilesim_isa::gpu::Shape;
use tilesim_isa::gpu::address::DYNAMIC_SHARED_START;
use tilesim_isa::gpu::occupancy::REGISTERS_PER_MULTIPROCESSOR;
use tilesim_isa::target::Gpu;

/// The value of a `cudaDeviceAttr`. A feature that tilesim lacks is reported as absent.
pub fn attribute(chip: &Gpu, gpu: usize, number: u32) -> Option<i32> {
    let (major, minor) = chip.compute_capability;
    let value = match number {
        1..=3 => chip.threads_per_block,
        4 => 64,
        5..=7 => Shape::MAX_GRID[number as usize - 5],
        8 => 48 << 10,
        9 => 64 << 10,
        10 | 51 => 32,
        11 => i32::MAX as u32,
        12 | 82 => REGISTERS_PER_MULTIPROCESSOR,
        13 => chip.clock_khz,
        14 | 30 => 512,
        16 => chip.multiprocessors,
        33 => gpu as u32 + 1,
        36 => chip.memory_clock_khz,
        37 => chip.memory_bus_bits,
        38 => chip.l2_bytes as u32,
        39 => chip.threads_per_multiprocessor,
        40 => 3,
        75 => major,
        76 => minor,
        81 => chip.smem_bytes_per_multiprocessor,
        87 => {
            if matches!((major, minor), (10, 3) | (12, _)) {
                64
            } else {
                2
            }
        }
        97 => chip.smem_bytes_per_block,
        106 => chip.blocks_per_multiprocessor,
        108 => (chip.l2_bytes / 8 * 5) as u32,
        109 => (128 << 20) - 4096,
        111 => DYNAMIC_SHARED_START,
        120 => (chip.blocks_per_cluster > 1).into(),
        126 => {
            if major < 9 {
                1
            } else {
                4
            }
        }
        // Overlap, mapped, managed and registered memory, priorities, caches, cooperative launches, pools.
        15 | 19 | 31 | 41 | 78..=80 | 83 | 89..=91 | 95 | 99 | 113 | 115 => 1,
        // The limits of textures and surfaces.
        21 | 22 | 55 | 56 | 70 => 1 << 17,
        23 | 57 | 71 => 1 << 16,
        24..=26 | 58..=60 => 1 << 14,
        27 | 28 | 42 | 45 | 46 | 49 | 52 | 53 | 61 | 63 | 64 | 66 | 67 | 73 | 74 | 77 => 1 << 15,
        29 | 43 | 62 | 65 => 1 << 11,
        47 | 48 => 1 << 13,
        54 | 68 => 2046,
        69 => 1 << 28,
        72 => (1 << 21) - 32,
        131 | 134 => return Some(-1),
        ..=160 if number != 0 => 0,
        _ => return None,
    };
    Some(value as i32)
}

/// The fields of a `cudaDeviceProp` after `totalGlobalMem`, by their attributes. A negative one is a `size_t`.
const FIELDS: [i16; 109] = [
    -8, 12, 10, -11, 1, 2, 3, 4, 5, 6, 7, -9, 75, 76, -14, -51, 16, 18, 19, 21, 77, 22, 23, 73, 74,
    70, 71, 72, 45, 46, 24, 25, 26, 47, 48, 49, 52, 42, 43, 27, 28, 29, 53, 54, 55, 56, 57, 58, 59,
    60, 61, 62, 63, 64, 65, 66, 67, 68, -30, 31, 32, 33, 34, 50, 35, 40, 41, 37, 38, 108, 39, 78,
    79, 80, -81, 82, 83, 84, 85, 86, 88, 89, 90, 91, 95, -97, 100, 101, 106, 109, -111, 99, 112,
    113, 114, 115, 116, 117, 118, 119, 121, 125, 120, 129, 130, 131, 133, 134, 139,
];

/// The size of a `cudaDeviceProp` in CUDA 13.
pub const PROPERTIES_BYTES: usize = 1008;

pub fn properties(target: Target, chip: &Gpu, gpu: usize) -> [u8; PROPERTIES_BYTES] {
    let mut bytes = target.device_kind.as_bytes().to_vec();
    bytes.resize(256, 0);
    bytes.extend(b"tilesim GPU ");
    bytes.extend((gpu as u32).to_be_bytes());
    bytes.resize(288, 0);
    bytes.extend(chip.memory_bytes.to_ne_bytes());
    for field in FIELDS {
        let value = attribute(chip, gpu, field.unsigned_abs().into()).unwrap_or(0);
        if field < 0 {
            bytes.resize(bytes.len().next_multiple_of(8), 0);
            bytes.extend((value as u64).to_ne_bytes());
        } else {
            bytes.extend(value.to_ne_bytes());
        }
    }
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}
