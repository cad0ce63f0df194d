//! Replays golden cases. The first line names a family, such as `h100/tma_load`, whose arrays they get.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use tilesim_fuzz::mutate_text;

fuzz_target!(|data: &[u8]| {
    replay(&String::from_utf8_lossy(data));
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_text(data, size, max_size, seed)
});

fn replay(text: &str) -> Option<()> {
    let (family, lines) = text.split_once('\n')?;
    let (golden, folder) =
        (tilesim_conformance::golden_folder().join(family), tempfile::tempdir().ok()?);
    let path = folder.path().join(golden.file_name()?).with_extension("jsonl");
    std::os::unix::fs::symlink(golden.with_extension("npz"), path.with_extension("npz")).ok()?;
    std::fs::write(&path, lines).ok()?;
    tilesim_conformance::run(&path, |case| drop(case.to_string())).ok()
}
