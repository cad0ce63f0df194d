//! Checks a file of configs or a space of them, and runs and explains a small one.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use tilesim::config::{ConfigFile, Operation};
use tilesim::{Dtype, Target, single};
use tilesim_fuzz::{command, mutate_text};

/// Larger ones are legal, and slow.
const MAX_ELEMENTS: u64 = 1 << 18;

fuzz_target!(|data: &[u8]| {
    let files = [("config", data)];
    command(&files, "check @config");
    let file = ConfigFile::new(data, None);
    if let Ok(space) = file.space() {
        let points = space.samples().take(64).flat_map(|number| space.point(number, None, None));
        points.for_each(|config| drop(config.check()));
    }
    if file.records(None).flatten().all(|record| is_quick(&record.config.operation)) {
        command(&files, "run @config");
        command(&files, "explain @config --svg @drawing");
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_text(data, size, max_size, seed)
});

fn is_quick(operation: &Operation) -> bool {
    match operation {
        Operation::AsyncCopy(it) => is_tiny_or_refused(single::async_copy_inputs(it)),
        Operation::SplatStore(it) => is_tiny_or_refused(single::splat_store_inputs(it)),
        Operation::TensorCopy(it) => {
            Target::ALL.iter().all(|&target| is_tiny_or_refused(single::tensor_copy_inputs(it, target)))
        }
        Operation::Wgmma(it) => is_tiny_or_refused(single::wgmma_inputs(it)),
        Operation::Tcgen05Mma(it) => is_tiny_or_refused(single::tcgen05_mma_inputs(it)),
        Operation::TmemRef(it) => is_tiny_or_refused(single::tmem_ref_inputs(it)),
        Operation::BlockSpec(it) => is_tiny_or_refused(single::block_spec_inputs(it)),
        Operation::TpuPipeline(it) => is_tiny_or_refused(single::tpu_pipeline_inputs(it)),
        _ => false,
    }
}

fn is_tiny_or_refused<N>(inputs: impl IntoIterator<Item = (N, Dtype, Vec<u64>)>) -> bool {
    let count = |shape: Vec<u64>| shape.into_iter().fold(1, u64::saturating_mul);
    let total = inputs.into_iter().map(|input| count(input.2)).fold(0, u64::saturating_add);
    !(MAX_ELEMENTS..=1 << 27).contains(&total)
}
