//! `tilesim explain`. The layouts and counts are worked out by hand from the manuals.

use super::{Folder, SPLAT};

const COPY: &str = r#"{"op": "async_copy", "target": "h100", "gmem_shape": [64, 64],
    "dtype": "f16", "slice_shape": [64, 64], "swizzle": 128}"#;

/// The output's lines, with single spaces between their words.
fn explain(config: &str, options: &str) -> Vec<String> {
    let outcome = Folder::new().piping(config, &format!("explain - {options}"));
    assert_eq!((outcome.status, &*outcome.stderr), (0, ""));
    outcome.stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

#[track_caller]
fn assert_has(lines: &[String], wanted: &[&str]) {
    for line in wanted {
        assert!(lines.iter().any(|own| own == line), "no {line:?} in {lines:#?}");
    }
}

#[test]
fn a_swizzle_and_its_bank_conflicts() {
    assert_has(
        &explain(COPY, ""),
        &[
            "byte 384 3,24 3,16 3,8 3,0 3,56 3,48 3,40 3,32",
            "1x32x4 (along a row): 1, no conflict; 1 without the swizzle",
            "32x1x4 (down a column): 4, bank conflicts; the least is 1; 32 without the swizzle",
            "8x1x16 (one matrix of ldmatrix): 1, no conflict; 8 without the swizzle",
        ],
    );
    assert_has(
        &explain(COPY, "--access 32x1x16"),
        &["32x1x16: 4, no conflict; 32 without the swizzle"],
    );
    Folder::new().piping(COPY, "explain - --access 1x32x16").assert_fails(2, "128-byte rows");
    Folder::new().piping(COPY, "explain - --access 8x8x4").assert_fails(2, "not 64");
}

#[test]
fn a_folded_matrix_in_tensor_memory() {
    let config = r#"{"op": "tmem_ref", "target": "b200", "shape": [64, 32], "dtype": "f32"}"#;
    assert_has(
        &explain(config, ""),
        &["32:48 1 0:16 [16:32, 0:16]", "48:64 1 0:16 [16:32, 16:32]"],
    );
}

#[test]
fn a_schedule_counts_only_the_bytes_inside_the_array() {
    let config = r#"{"op": "block_spec", "target": "tpu-v5e", "array_shape": [20, 128],
        "dtype": "f32", "block_shape": [8, 128]}"#;
    assert_has(
        &explain(config, ""),
        &["copy [2, 0] into slot 0", "input0: 10240 bytes moved, of an array of 10240; copies: 3"],
    );
}

#[test]
fn an_svg_has_a_box_for_each_chunk() {
    let folder = Folder::new();
    assert_eq!(folder.piping(COPY, "explain - --svg copy.svg").status, 0);
    let svg = std::fs::read_to_string(folder.path("copy.svg")).unwrap();
    assert_eq!((svg.matches("<rect x=").count(), svg.ends_with("</svg>\n")), (64, true));
}

#[test]
fn what_cannot_be_drawn_says_so() {
    Folder::new().piping(SPLAT, "explain -").assert_fails(3, "no swizzle");
    Folder::new().piping(&COPY.replace("f16", "f32"), "explain -").assert_fails(1, "swizzle-width");
    Folder::new().piping(COPY, "run - --page x.html").assert_fails(2, "Options for a launch");
}
