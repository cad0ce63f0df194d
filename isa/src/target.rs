//! The chips that tilesim emulates, each a row of data.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::feature::{
    Architecture, Feature, Features, SM_80, SM_90A, SM_100A, SM_103A, SM_120A, Suffix,
};
use crate::mma::{Unit, WarpCore};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A chip, parsed from its name in any letter case: `"b200".parse::<Target>()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// In lower case, such as `h100` or `tpu-v5e`. The target displays and serialises as this.
    pub name: &'static str,
    /// What JAX reports as `Device.device_kind`.
    pub device_kind: &'static str,
    /// Its family, limits and features.
    pub chip: Chip,
}

/// The family of a [`Target`], with its limits and features.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    /// Runs Mosaic GPU and PTX.
    Gpu(&'static Gpu),
    /// Runs Mosaic for TPUs.
    Tpu(&'static Tpu),
}

/// The limits and features of an NVIDIA GPU.
#[derive(Debug, PartialEq, Eq)]
pub struct Gpu {
    /// Major and minor, such as (9, 0).
    pub compute_capability: (u32, u32),
    /// With the limits on each, this decides how many clusters are resident at once.
    pub multiprocessors: u32,
    /// The most that a kernel can opt in to, static and dynamic together.
    pub smem_bytes_per_block: u32,
    /// Shared among its resident blocks.
    pub smem_bytes_per_multiprocessor: u32,
    /// At most.
    pub threads_per_block: u32,
    /// Resident at once, at most.
    pub threads_per_multiprocessor: u32,
    /// Resident at once, at most.
    pub blocks_per_multiprocessor: u32,
    /// With the opt-in to non-portable sizes, which Mosaic GPU's runtime makes.
    pub blocks_per_cluster: u32,
    /// Global memory, as the data sheet gives it. A driver keeps a little of it.
    pub memory_bytes: u64,
    /// The L2 cache, which is reported and not modelled.
    pub l2_bytes: u64,
    /// The multiprocessors' highest clock, which is reported and not modelled.
    pub clock_khz: u32,
    /// The memory's highest clock, which is reported and not modelled.
    pub memory_clock_khz: u32,
    /// The width of the memory's bus, which is reported and not modelled.
    pub memory_bus_bits: u32,
    /// Which instructions it has.
    pub features: Features,
    /// How its `mma.sync` rounds.
    pub warp_core: WarpCore,
}

impl Gpu {
    /// The tensor core that its libraries multiply with.
    pub fn fastest_unit(&self) -> Unit {
        if self.features.has(Feature::Tcgen05) {
            Unit::Tcgen05
        } else if self.features.has(Feature::Wgmma) {
            Unit::Wgmma
        } else {
            Unit::MmaSync(self.warp_core)
        }
    }

    /// The `.target` that has all of its features. Before Hopper, none has a suffix.
    pub fn architecture(&self) -> Architecture {
        let (major, minor) = self.compute_capability;
        let suffix = if major < 9 { Suffix::Plain } else { Suffix::Specific };
        Architecture { number: 10 * major + minor, suffix }
    }
}

/// The limits and features of a TPU.
#[derive(Debug, PartialEq, Eq)]
pub struct Tpu {
    /// Such as 5, for both v5e and v5p.
    pub generation: u32,
    /// TensorCores that share one device's HBM and split its parallel grid axes.
    pub cores: u32,
    /// The vector memory of one core.
    pub vmem_bytes: u64,
    /// What the compiler keeps for itself, whatever the kernel's limit.
    pub reserved_vmem_bytes: u64,
    /// What a kernel gets unless it sets `vmem_limit_bytes`.
    pub default_vmem_limit_bytes: u64,
    /// The scalar memory of one core.
    pub smem_bytes: u64,
    /// The part of it that the compiler keeps for itself.
    pub reserved_smem_bytes: u64,
    /// How many a kernel can declare, at most.
    pub semaphores: u64,
    /// Whether the compiler's rules on alignment and types were recorded for this chip.
    pub has_recorded_refusals: bool,
    /// Whether the matrix unit takes integers and 8-bit floats.
    pub has_narrow_matmuls: bool,
    /// Whether a gather can run along sublanes, and not only along lanes.
    pub has_sublane_gather: bool,
    /// The narrowest elements that a store can mask within a word.
    pub narrowest_mask_bits: u32,
    /// The narrowest integers that can be converted.
    pub narrowest_unpacked_bits: u32,
    /// Those that Pallas can run kernels on.
    pub sparse_cores: Option<SparseCores>,
}

/// The SparseCores of one device, as `pltpu.get_tpu_info` gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SparseCores {
    /// How many there are.
    pub count: u32,
    /// The vector subcores of each. It also has one scalar subcore.
    pub subcores: u32,
    /// The 32-bit elements of a vector register.
    pub lanes: u32,
    /// The vector memory of one vector subcore.
    pub vmem_bytes: u64,
}

/// The SXM model.
pub const H100: Gpu = Gpu {
    compute_capability: (9, 0),
    multiprocessors: 132,
    smem_bytes_per_block: 227 * KIB as u32,
    smem_bytes_per_multiprocessor: 228 * KIB as u32,
    threads_per_block: 1024,
    threads_per_multiprocessor: 2048,
    blocks_per_multiprocessor: 32,
    blocks_per_cluster: 16,
    memory_bytes: 80 * GIB,
    l2_bytes: 50 * MIB,
    clock_khz: 1_980_000,
    memory_clock_khz: 2_619_000,
    memory_bus_bits: 5120,
    features: SM_90A,
    warp_core: WarpCore::Hopper,
};

/// The SXM model with 80 GB.
const A100: Gpu = Gpu {
    compute_capability: (8, 0),
    multiprocessors: 108,
    smem_bytes_per_block: 163 * KIB as u32,
    smem_bytes_per_multiprocessor: 164 * KIB as u32,
    blocks_per_cluster: 1,
    l2_bytes: 40 * MIB,
    clock_khz: 1_410_000,
    memory_clock_khz: 1_593_000,
    features: SM_80,
    warp_core: WarpCore::Ampere,
    ..H100
};

const B200: Gpu = Gpu {
    compute_capability: (10, 0),
    multiprocessors: 148,
    memory_bytes: 180 * GIB,
    l2_bytes: 126 * MIB,
    clock_khz: 1_965_000,
    memory_clock_khz: 3_996_000,
    memory_bus_bits: 7680,
    features: SM_100A,
    ..H100
};

/// The SXM model.
const B300: Gpu = Gpu {
    compute_capability: (10, 3),
    memory_bytes: 270 * GIB,
    clock_khz: 2_032_000,
    features: SM_103A,
    ..B200
};

const RTX_5090: Gpu = Gpu {
    compute_capability: (12, 0),
    multiprocessors: 170,
    smem_bytes_per_block: 99 * KIB as u32,
    smem_bytes_per_multiprocessor: 100 * KIB as u32,
    threads_per_multiprocessor: 1536,
    blocks_per_multiprocessor: 24,
    blocks_per_cluster: 8,
    memory_bytes: 32 * GIB,
    l2_bytes: 96 * MIB,
    clock_khz: 2_407_000,
    memory_clock_khz: 14_001_000,
    memory_bus_bits: 512,
    features: SM_120A,
    warp_core: WarpCore::Rtx,
    ..H100
};

const V5E: Tpu = Tpu {
    generation: 5,
    cores: 1,
    vmem_bytes: 128 * MIB,
    reserved_vmem_bytes: 0,
    default_vmem_limit_bytes: 16 * MIB,
    smem_bytes: MIB,
    reserved_smem_bytes: 136,
    semaphores: 443,
    has_recorded_refusals: true,
    has_narrow_matmuls: true,
    has_sublane_gather: true,
    narrowest_mask_bits: 8,
    narrowest_unpacked_bits: 2,
    sparse_cores: None,
};

const V4: Tpu = Tpu {
    generation: 4,
    cores: 2,
    vmem_bytes: 16 * MIB,
    has_narrow_matmuls: false,
    has_sublane_gather: false,
    narrowest_mask_bits: 16,
    narrowest_unpacked_bits: 4,
    ..V5E
};

const V5P: Tpu = Tpu {
    cores: 2,
    vmem_bytes: 64 * MIB,
    reserved_vmem_bytes: 64 * KIB,
    sparse_cores: Some(SparseCores { count: 4, subcores: 16, lanes: 8, vmem_bytes: 512 * KIB }),
    ..V5E
};

const V6E: Tpu = Tpu {
    generation: 6,
    reserved_vmem_bytes: 64 * KIB,
    default_vmem_limit_bytes: 32 * MIB,
    sparse_cores: Some(SparseCores { count: 2, subcores: 16, lanes: 8, vmem_bytes: 256 * KIB }),
    ..V5E
};

const TPU_7X: Tpu = Tpu {
    generation: 7,
    vmem_bytes: 64 * MIB,
    semaphores: 4096,
    has_recorded_refusals: false,
    sparse_cores: Some(SparseCores { count: 2, subcores: 16, lanes: 16, vmem_bytes: 512 * KIB }),
    ..V6E
};

const fn row(name: &'static str, device_kind: &'static str, chip: Chip) -> Target {
    Target { name, device_kind, chip }
}

impl Target {
    /// Every target, the GPUs first.
    pub const ALL: &'static [Target] = &[
        row("h100", "NVIDIA H100 80GB HBM3", Chip::Gpu(&H100)),
        row("b200", "NVIDIA B200", Chip::Gpu(&B200)),
        row("a100", "NVIDIA A100-SXM4-80GB", Chip::Gpu(&A100)),
        row("b300", "NVIDIA B300 SXM6 AC", Chip::Gpu(&B300)),
        row("rtx5090", "NVIDIA GeForce RTX 5090", Chip::Gpu(&RTX_5090)),
        row("tpu-v4", "TPU v4", Chip::Tpu(&V4)),
        row("tpu-v5e", "TPU v5 lite", Chip::Tpu(&V5E)),
        row("tpu-v5p", "TPU v5", Chip::Tpu(&V5P)),
        row("tpu-v6e", "TPU v6 lite", Chip::Tpu(&V6E)),
        row("tpu-7x", "TPU7x", Chip::Tpu(&TPU_7X)),
    ];
}

/// A name that is no [`Target`]'s. Its message lists those that are.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown target {0:?}; the targets are {names}{guess}", names = target_names(), guess = guess(.0))]
pub struct UnknownTarget(String);

fn guess(name: &str) -> String {
    crate::spelling::did_you_mean(name, Target::ALL.iter().map(|target| target.name))
}

fn target_names() -> String {
    let names: Vec<_> = Target::ALL.iter().map(|target| target.name).collect();
    names.join(", ")
}

impl FromStr for Target {
    type Err = UnknownTarget;

    fn from_str(name: &str) -> Result<Self, UnknownTarget> {
        let found = Target::ALL.iter().find(|t| t.name.eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| UnknownTarget(name.to_owned()))
    }
}

impl Serialize for Target {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name)
    }
}

impl<'de> Deserialize<'de> for Target {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_ignore_letter_case() {
        assert_eq!("TPU-v5E".parse::<Target>().unwrap().name, "tpu-v5e");
    }

    #[test]
    fn an_unknown_name_lists_the_known_ones() {
        let message = "v100".parse::<Target>().unwrap_err().to_string();
        assert!(message.contains("\"v100\"") && message.contains("h100, b200"), "{message}");
    }
}
