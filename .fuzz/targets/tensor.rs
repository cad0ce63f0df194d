//! Gives a `.npy`, `.npz` or safetensors file to a copy of a float type and of an integer type.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use tilesim_fuzz::{command, mutate_text};

fuzz_target!(|data: &[u8]| {
    for dtype in ["bfloat16", "int8"] {
        let config = format!(
            r#"{{"op": "async_copy", "target": "h100", "dtype": "{dtype}", "gmem_shape": [2, 16], "slice_shape": [2, 16]}}"#
        );
        let files = [("config", config.as_bytes()), ("arrays", data)];
        command(&files, "run @config --input @arrays --output @out");
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_text(data, size, max_size, seed)
});
