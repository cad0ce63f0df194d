//! Draws small configs: three in four are legal, and the rest near misses.

use std::fmt::Debug;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use serde_json::Value;
use tilesim_isa::Target;
use tilesim_isa::feature::Feature;
use tilesim_isa::target::Chip;
use tilesim_ops::config::{Check, Config, Operation};

use crate::generate::{copy, mma, ptx_mma, tensor_copy, tmem_ref, tpu};
use crate::reference::elements;

/// One case in this many may be [`LARGER`] times as large as is usual.
const LARGE_ONE_IN: u32 = 200;
const LARGER: u64 = 16;
/// After this many draws that are too large, the smallest of them is taken.
const MAX_DRAWS: usize = 24;
/// The sizes that JAX answers for in good time.
const MODERATE: std::ops::RangeInclusive<u64> = 1..=4096;

/// What to draw from.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Values of `op`, each with its targets. Neither list is empty.
    pub operations: Vec<(&'static str, Vec<Target>)>,
    /// Whether to leave out what JAX cannot answer for: sizes that are zero or huge, and `ptx`.
    pub is_moderate: bool,
}

/// The targets that have an operation.
pub fn targets_of(op: &str) -> Vec<Target> {
    let has = |target: &Target| match (op, target.chip) {
        ("splat_store", chip) => matches!(chip, Chip::Gpu(_)),
        ("async_copy" | "tensor_copy", Chip::Gpu(gpu)) => gpu.features.has(Feature::Tma),
        ("wgmma", Chip::Gpu(gpu)) => gpu.features.has(Feature::Wgmma),
        ("tcgen05_mma" | "tmem_ref", Chip::Gpu(gpu)) => gpu.features.has(Feature::Tcgen05),
        (_, chip) => matches!((op, chip), ("block_spec" | "tpu_pipeline", Chip::Tpu(_))),
    };
    Target::ALL.iter().copied().filter(has).collect()
}

pub fn case_random(seed: u64, number: u64) -> fastrand::Rng {
    let stream = fastrand::Rng::with_seed(seed).u64(..);
    fastrand::Rng::with_seed(stream ^ number.wrapping_mul(0x9e37_79b9_7f4a_7c15)).fork()
}

struct Family {
    legal: BoxedStrategy<Operation>,
    near: BoxedStrategy<Operation>,
    usual_elements: u64,
    targets: Vec<Target>,
}

/// The generators of one thread.
pub struct Drawer {
    families: Vec<Family>,
    is_moderate: bool,
}

impl Drawer {
    pub fn new(scope: &Scope) -> Drawer {
        let families = scope.operations.iter().map(|(op, targets)| family(op, targets));
        Drawer { families: families.collect(), is_moderate: scope.is_moderate }
    }

    pub fn draw(&self, random: &mut fastrand::Rng) -> Config {
        let family = &self.families[random.usize(..self.families.len())];
        let target = family.targets[random.usize(..family.targets.len())];
        let is_legal = random.u8(..4) != 0;
        let room = family.usual_elements * if random.u32(..LARGE_ONE_IN) == 0 { LARGER } else { 1 };
        let rng = TestRng::from_seed(RngAlgorithm::XorShift, &random.u128(..).to_le_bytes());
        let mut runner = TestRunner::new_with_rng(ProptestConfig::default(), rng);
        let mut smallest: Option<(u64, Operation)> = None;
        let mut draws = 0;
        loop {
            let strategy = if is_legal { &family.legal } else { &family.near };
            let mut operation = strategy.new_tree(&mut runner).expect("none filters").current();
            if is_legal {
                operation = operation.suggestion(target).unwrap_or(operation);
            }
            if self.is_moderate && !is_moderate(&operation) {
                continue;
            }
            let size = if operation.check(target).is_ok() { elements(&operation) } else { 0 };
            let best = smallest.take().filter(|best| best.0 <= size).unwrap_or((size, operation));
            draws += 1;
            if best.0 <= room || draws == MAX_DRAWS {
                return Config { id: None, target, operation: best.1 };
            }
            smallest = Some(best);
        }
    }
}

fn family(op: &str, targets: &[Target]) -> Family {
    fn any<T: Into<Operation> + Debug + 'static>(
        strategy: impl Strategy<Value = T> + 'static,
    ) -> BoxedStrategy<Operation> {
        strategy.prop_map(Into::into).boxed()
    }
    let sizes = || prop_oneof![3 => tpu::small_size(), 1 => tpu::any_size()].boxed();
    let (legal, near, usual_elements) = match op {
        "async_copy" => (any(copy::aligned_copy()), any(copy::async_copy(sizes())), 6000),
        "splat_store" => {
            (any(copy::splat_store(tpu::small_size())), any(copy::splat_store(sizes())), 4096)
        }
        "tensor_copy" => (
            any(tensor_copy::legal_tensor_copy()),
            any(tensor_copy::near_tensor_copy(sizes())),
            8000,
        ),
        "wgmma" => (any(mma::legal_wgmma()), any(mma::near_wgmma(2)), 8000),
        "tcgen05_mma" => (
            any(prop_oneof![2 => mma::legal_tcgen05_mma(), 1 => ptx_mma::legal_ptx_mma()]),
            any(prop_oneof![3 => mma::near_tcgen05_mma(2), 1 => ptx_mma::near_ptx_mma()]),
            24000,
        ),
        "tmem_ref" => (any(tmem_ref::legal_tmem_ref()), any(tmem_ref::near_tmem_ref(3)), 6200),
        "block_spec" => {
            (any(tpu::block_spec(tpu::tiny_size(), 3)), any(tpu::block_spec(sizes(), 4)), 6200)
        }
        _ => {
            (any(tpu::tpu_pipeline(tpu::tiny_size(), 2)), any(tpu::tpu_pipeline(sizes(), 3)), 12000)
        }
    };
    Family { legal, near, usual_elements, targets: targets.to_vec() }
}

fn is_moderate(operation: &Operation) -> bool {
    fn holds(name: &str, value: &Value) -> bool {
        let may_be_zero = matches!(name, "slice_start" | "column_slice" | "transpose");
        match value {
            Value::Number(number) => number.as_i64().is_some_and(|number| {
                MODERATE.contains(&number.unsigned_abs()) || (number == 0 && may_be_zero)
            }),
            Value::Array(items) => items.iter().all(|item| holds(name, item)),
            Value::Object(_) if name == "ptx" => false,
            Value::Object(fields) => fields.iter().all(|(name, value)| holds(name, value)),
            _ => true,
        }
    }
    holds("", &serde_json::to_value(operation).expect("an operation is plain data"))
}
