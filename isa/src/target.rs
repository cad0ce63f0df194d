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
    pub default_vmem_limit_bytes: u64,
    pub smem_bytes: u64,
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

const fn tpu(generation: u32, cores: u32, vmem_mib: u64, default_limit_mib: u64) -> Tpu {
    Tpu {
        generation,
        cores,
        vmem_bytes: vmem_mib * MIB,
        default_vmem_limit_bytes: default_limit_mib * MIB,
        smem_bytes: MIB,
    }
}

const fn row(name: &'static str, device_kind: &'static str, chip: Chip) -> Target {
    Target { name, device_kind, chip }
}

impl Target {
    pub const ALL: &'static [Target] = &[
        row("h100", "NVIDIA H100 80GB HBM3", Chip::Gpu(&H100)),
        row("b200", "NVIDIA B200", Chip::Gpu(&B200)),
        row("tpu-v4", "TPU v4", Chip::Tpu(&tpu(4, 2, 16, 16))),
        row("tpu-v5e", "TPU v5 lite", Chip::Tpu(&tpu(5, 1, 128, 16))),
        row("tpu-v5p", "TPU v5", Chip::Tpu(&tpu(5, 2, 64, 16))),
        row("tpu-v6e", "TPU v6 lite", Chip::Tpu(&tpu(6, 1, 128, 32))),
        row("tpu-7x", "TPU7x", Chip::Tpu(&tpu(7, 1, 64, 32))),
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
