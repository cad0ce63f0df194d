//! Reads what a CUDA program brings: its ELF file, the PTX in its fatbins and its kernels' names.
#![no_main]

#[path = "../../cuda/src/fatbin.rs"]
#[expect(dead_code, reason = "its other function trusts a pointer from the program")]
mod fatbin;
#[path = "../../cuda/src/names.rs"]
mod names;

use libfuzzer_sys::fuzz_target;
use tilesim_isa::feature::Architecture;

fuzz_target!(|data: &[u8]| {
    let chip = Architecture::named("sm_90a").expect("a known chip");
    fatbin::best(&fatbin::modules(data), chip);
    names::demangled(&String::from_utf8_lossy(data));
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, data).expect("room for a small file");
    tilesim_cuda::obstacle(file.path());
});
