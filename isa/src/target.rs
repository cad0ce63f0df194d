//! The chips that tilesim emulates, each a row of data.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A chip, parsed from its name in any letter case: `"b200".parse::<Target>()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub name: &'static str,
    /// What JAX reports as `Device.device_kind`.
    pub device_kind: &'static str,
    pub chip: Chip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    Gpu(&'static Gpu),
    Tpu(&'static Tpu),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Gpu {
    pub compute_capability: (u32, u32),
    pub multiprocessors: u32,
    pub smem_bytes_per_block: u32,
    pub smem_bytes_per_multiprocessor: u32,
    pub threads_per_block: u32,
    pub threads_per_multiprocessor: u32,
    pub blocks_per_multiprocessor: u32,
    /// With the opt-in to non-portable sizes, which Mosaic GPU's runtime makes.
    pub blocks_per_cluster: u32,
    pub has_wgmma: bool,
    pub has_tcgen05: bool,
    pub has_cluster_launch_control: bool,
    pub has_tma_gather: bool,
    /// Whether `ldmatrix` and `stmatrix` can transpose 8-bit elements.
    pub has_byte_matrices: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Tpu {
    pub generation: u32,
    /// TensorCores that share one device's HBM and split its parallel grid axes.
    pub cores: u32,
    pub vmem_bytes: u64,
    /// What the compiler keeps for itself, whatever the kernel's limit.
    pub reserved_vmem_bytes: u64,
    pub default_vmem_limit_bytes: u64,
    pub smem_bytes: u64,
    pub reserved_smem_bytes: u64,
    /// How many a kernel can declare, at most.
    pub semaphores: u64,
    /// Whether the compiler's rules on alignment and types were recorded for this chip.
    pub has_recorded_refusals: bool,
    /// Whether the matrix unit takes integers and 8-bit floats.
    pub has_narrow_matmuls: bool,
    pub has_sublane_gather: bool,
    /// The narrowest elements that a store can mask within a word.
    pub narrowest_mask_bits: u32,
    /// The narrowest integers that can be converted.
    pub narrowest_unpacked_bits: u32,
}

pub const H100: Gpu = Gpu {
    compute_capability: (9, 0),
    multiprocessors: 132,
    smem_bytes_per_block: 227 * KIB as u32,
    smem_bytes_per_multiprocessor: 228 * KIB as u32,
    threads_per_block: 1024,
    threads_per_multiprocessor: 2048,
    blocks_per_multiprocessor: 32,
    blocks_per_cluster: 16,
    has_wgmma: true,
    has_tcgen05: false,
    has_cluster_launch_control: false,
    has_tma_gather: false,
    has_byte_matrices: false,
};

const B200: Gpu = Gpu {
    compute_capability: (10, 0),
    multiprocessors: 148,
    has_wgmma: false,
    has_tcgen05: true,
    has_cluster_launch_control: true,
    has_tma_gather: true,
    has_byte_matrices: true,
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

const V5P: Tpu = Tpu { cores: 2, vmem_bytes: 64 * MIB, reserved_vmem_bytes: 64 * KIB, ..V5E };

const V6E: Tpu =
    Tpu { generation: 6, reserved_vmem_bytes: 64 * KIB, default_vmem_limit_bytes: 32 * MIB, ..V5E };

const TPU_7X: Tpu = Tpu {
    generation: 7,
    vmem_bytes: 64 * MIB,
    semaphores: 4096,
    has_recorded_refusals: false,
    ..V6E
};

const fn row(name: &'static str, device_kind: &'static str, chip: Chip) -> Target {
    Target { name, device_kind, chip }
}

impl Target {
    pub const ALL: &'static [Target] = &[
        row("h100", "NVIDIA H100 80GB HBM3", Chip::Gpu(&H100)),
        row("b200", "NVIDIA B200", Chip::Gpu(&B200)),
        row("tpu-v4", "TPU v4", Chip::Tpu(&V4)),
        row("tpu-v5e", "TPU v5 lite", Chip::Tpu(&V5E)),
        row("tpu-v5p", "TPU v5", Chip::Tpu(&V5P)),
        row("tpu-v6e", "TPU v6 lite", Chip::Tpu(&V6E)),
        row("tpu-7x", "TPU7x", Chip::Tpu(&TPU_7X)),
    ];
}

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
        let message = "a100".parse::<Target>().unwrap_err().to_string();
        assert!(message.contains("\"a100\"") && message.contains("h100, b200"), "{message}");
    }
}
