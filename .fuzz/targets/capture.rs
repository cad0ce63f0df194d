//! Reads a capture, replays it with a probe, and draws it.
//!
//! Checksums would refuse nearly every changed archive, so an input that is JSON is packed into one.
#![no_main]

use std::io::{Cursor, Write};

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use tilesim_runtime::inspect::Capture;
use tilesim_emulator::probe::Probe;
use tilesim_fuzz::{arrays, impatiently, mutate_text};
use zip::write::{SimpleFileOptions, ZipWriter};

fuzz_target!(|data: &[u8]| {
    replay(packed(data).as_deref().unwrap_or(data));
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_text(data, size, max_size, seed)
});

fn packed(record: &[u8]) -> Option<Vec<u8>> {
    let launch = serde_json::from_slice::<Capture>(record).ok()?.launch;
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let mut add = |name: &str, bytes: &[u8]| {
        let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        archive.start_file(name, options).ok()?;
        archive.write_all(bytes).ok()
    };
    add("capture.json", record)?;
    let [inputs, outputs] = arrays(&launch, record.len() as u64)?;
    for (role, count, buffers) in
        [("input", launch.inputs.len(), inputs), ("output", launch.outputs.len(), outputs)]
    {
        for (at, bytes) in buffers.iter().enumerate() {
            add(&format!("device{}/{role}{}", at / count, at % count), bytes)?;
        }
    }
    Some(archive.finish().ok()?.into_inner())
}

fn replay(file: &[u8]) -> Option<()> {
    let capture = Capture::read(file).ok()?;
    let options = capture.settings.options(Probe::recording());
    let replay = impatiently(&options.interrupt, || capture.replay(&options));
    replay.findings().for_each(|finding| drop(replay.render(finding)));
    let folder = tempfile::tempdir().ok()?;
    replay.save_timeline(&folder.path().join("trace.json")).ok()?;
    replay.save_page(&folder.path().join("page.html")).ok()
}
