use std::path::{Path, PathBuf};

use tilesim_conformance::mma::replay_wgmma;
use tilesim_conformance::{Arrays, read_json_lines};

fn golden() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("golden/h100")
}

#[test]
fn every_wgmma_result_has_the_recorded_bits() {
    let mut elements = 0;
    for entry in golden().read_dir().unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        if name.starts_with("mma_") && name.ends_with(".npz") {
            for replay in replay_wgmma(&path).unwrap() {
                for (at, (computed, recorded)) in
                    replay.computed.iter().zip(&replay.recorded).enumerate()
                {
                    assert_eq!(
                        computed, recorded,
                        "{name}, case {}, {}, element {at}",
                        replay.id, replay.form
                    );
                    elements += 1;
                }
            }
        }
    }
    assert_eq!(elements, 2_224_128);
}

#[test]
fn unreadable_records_name_the_file_and_the_cause() {
    let (npz, jsonl) =
        (golden().join("mma_f32_f16_f16.npz"), golden().join("mma_f32_f16_f16.jsonl"));
    let mut arrays = Arrays::open(&npz).unwrap();
    for (error, expected) in [
        (arrays.get("e").err(), "f16.npz: array `e`"),
        (arrays.get_shaped("a", &[1], 2).err(), "64, 16] of 2 bytes, not [1] of 2"),
        (Arrays::open(&jsonl).err(), "f16.jsonl: invalid Zip archive"),
        (read_json_lines::<u32>(&jsonl).err(), "f16.jsonl: line 1: invalid type"),
        (replay_wgmma(Path::new("mma_f16_bf16_bf16.npz")).err(), "types that wgmma has"),
    ] {
        let message = error.unwrap().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
