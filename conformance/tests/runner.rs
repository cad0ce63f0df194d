//! The project's golden data passes, and damage to a copy of it does not go unnoticed.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use tilesim_conformance::{Case, golden_folder, run};

const FAMILY: &str = "mma_f32_f16_f16";

fn cases(path: &Path) -> Vec<Case> {
    let mut cases = Vec::new();
    run(path, |case| cases.push(case)).unwrap();
    cases
}

/// How many cases there are, and the reports of those that have not passed.
fn misses(path: &Path) -> (usize, Vec<String>) {
    let cases = cases(path);
    (cases.len(), cases.iter().filter(|case| case.outcome.is_err()).map(Case::to_string).collect())
}

fn empty_folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("runner").join(name);
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

fn original(extension: &str) -> PathBuf {
    golden_folder().join("h100").join(FAMILY).with_extension(extension)
}

fn lines() -> Vec<String> {
    fs::read_to_string(original("jsonl")).unwrap().lines().map(String::from).collect()
}

/// A copy of the family with these lines, in which `change` has had the file of the array `d`.
fn copy(name: &str, lines: &[String], change: fn(&mut Vec<u8>)) -> PathBuf {
    let path = empty_folder(name).join(FAMILY).with_extension("jsonl");
    fs::write(&path, lines.join("\n")).unwrap();
    let mut source = zip::ZipArchive::new(fs::File::open(original("npz")).unwrap()).unwrap();
    let mut target = zip::ZipWriter::new(fs::File::create(path.with_extension("npz")).unwrap());
    let options = zip::write::SimpleFileOptions::default();
    for name in ["a.npy", "b.npy", "c.npy", "d.npy"] {
        let mut bytes = Vec::new();
        source.by_name(name).unwrap().read_to_end(&mut bytes).unwrap();
        if name == "d.npy" {
            change(&mut bytes);
        }
        target
            .start_file(name, options.compression_method(zip::CompressionMethod::Stored))
            .unwrap();
        target.write_all(&bytes).unwrap();
    }
    target.finish().unwrap();
    path
}

#[track_caller]
fn assert_misses(path: &Path, total: usize, expected: &[&str]) {
    let (count, misses) = misses(path);
    assert_eq!((count, misses.len()), (total, expected.len()), "{misses:#?}");
    for (miss, expected) in misses.iter().zip(expected) {
        assert!(miss.contains(expected), "{miss}");
    }
}

#[test]
fn every_golden_record_passes() {
    let files =
        golden_folder().read_dir().unwrap().flat_map(|entry| entry.unwrap().path().read_dir());
    let files = files.flatten().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
    let records: usize = files.map(|path| fs::read_to_string(path).unwrap().lines().count()).sum();
    let (sampled_instructions, launches) = (27, 10);
    assert_misses(&golden_folder(), records + sampled_instructions + launches, &[]);
}

#[test]
fn a_flipped_bit_is_shown_with_its_element() {
    let path = copy("bit", &lines(), |d| *d.last_mut().unwrap() ^= 0x80);
    assert_misses(&path, lines().len(), &["mma_sync: d[63, 31]: expected 0x"]);
    let report = misses(&path).1.remove(0);
    let bits = |after| u32::from_str_radix(&report.split(after).nth(1).unwrap()[..8], 16).unwrap();
    assert_eq!(bits("expected 0x") ^ bits("actual 0x"), 1 << 31);
    assert!(report.ends_with("(1 of 2048 elements differ)"), "{report}");
}

#[test]
fn a_table_fails_under_another_instruction() {
    let path = empty_folder("scalar").join("scalar_float.jsonl");
    let arrays = golden_folder().join("h100/scalar_float.npz");
    fs::copy(arrays, path.with_extension("npz")).unwrap();
    let lines = ["rcp.approx.f32 %0, %1", "rcp.rn.f32 %0, %1", "rcp.odd.f32 %0, %1", "exit; exit"]
        .map(|ptx| {
            format!(r#"{{"ptx": "{ptx}", "inputs": ["argument.0"], "output": "rcp.approx.f32"}}"#)
        });
    fs::write(&path, lines.join("\n")).unwrap();
    assert_misses(&path, 4, &["elements differ", "cannot run", "is not one instruction"]);
}

#[test]
fn a_damaged_line_hides_no_other() {
    let mut lines = lines();
    let total = lines.len();
    lines[0] = format!("\u{feff}{}\r\n", lines[0]);
    lines[1].truncate(9);
    lines[2] = lines[2].replace("wgmma_rs", "wgmma_xx");
    lines[3] = lines[3].replace("forms", "form");
    lines[4] = lines[4].replace("wgmma_ss", "wgmma_ss.satfinite");
    lines[5] = r#"{"id": 7, "forms": ["mma_sync"]}"#.into();
    lines.pop();
    let expected = [
        ".jsonl:3: damaged: the line is not JSON",
        "cannot run: tilesim has no form `wgmma_xx`",
        "damaged: missing field `forms`",
        "damaged: floats have no",
        ".jsonl:7 (id 7): damaged: array `d` has a row that is [3, 64, 32] of 4 bytes, not [1,",
        "of the arrays has no line",
    ];
    assert_misses(&copy("lines", &lines, |_| {}), total, &expected);
}

#[test]
fn damaged_or_missing_files_fail() {
    let lines = lines();
    let all = |cause| vec![cause; lines.len()];
    let path = copy("files", &lines, |d| d.truncate(1000));
    assert_misses(&path, lines.len(), &all("do not make the shape"));
    fs::write(path.with_extension("npz"), "not an archive").unwrap();
    assert_misses(&path, lines.len(), &all("invalid Zip archive"));
    fs::write(&path, "\n").unwrap();
    assert_misses(&path, 1, &["has no records"]);
    fs::remove_file(&path).unwrap();
    assert_misses(path.parent().unwrap(), 1, &["damaged"]);
    fs::rename(path.with_extension("npz"), path.with_file_name("wmma_f16.npz")).unwrap();
    assert_misses(path.parent().unwrap(), 1, &["invalid Zip archive"]);
    for nothing in [path, empty_folder("empty")] {
        assert!(run(&nothing, |case| panic!("{case}")).is_err());
    }
}

#[test]
fn families_that_cannot_run_are_counted_in_any_folder() {
    let folder = empty_folder("nested");
    fs::create_dir_all(folder.join("a/b")).unwrap();
    fs::write(folder.join("a/b/warp_novel.jsonl"), "{}").unwrap();
    fs::write(folder.join("novel.jsonl"), "{}").unwrap();
    assert_misses(&folder, 2, &["cannot run: `warp_novel`", "cannot run: `novel`"]);
}

#[test]
fn a_verdict_passes_only_if_all_of_it_agrees() {
    let verdicts = fs::read_to_string(golden_folder().join("verdicts/tpu_pipeline.jsonl")).unwrap();
    let find = |text| verdicts.lines().find(|line| line.contains(text)).unwrap();
    let (ok, over, count) = (find(r#""ok": true"#), find("reported"), find("Only single"));
    let changes = [
        (ok, r#""ok": true"#, r#""ok": false, "class": "TypeError""#, "TypeError, actual ok"),
        (ok, r#""ok": true"#, r#""ok": false"#, "damaged"),
        (ok, r#""ok": true"#, r#""ok": true, "message": """#, "damaged"),
        (ok, r#""vmem_bytes": "#, r#""vmem_bytes": 1"#, "vmem_bytes: expected 1"),
        (ok, "vmem_bytes", "vmem", "damaged: unknown field"),
        (ok, "expect", "except", "damaged: missing field `expect`"),
        (ok, "[3, 8192]", r#"["3", 8192]"#, "damaged: `inputs[0].array_shape[0]`: expected an"),
        (over, "JaxRuntimeError", "ValueError", "expected ValueError"),
        (over, "E1001", "E1002", "E1002"),
        (over, r#""excess": ""#, r#""excess": "1"#, "reported: expected"),
        (count, "Got 3.", "Got 3", r#"Got 3", actual LoweringException"#),
    ];
    let lines = changes.map(|(line, from, to, _)| line.replace(from, to));
    let path = empty_folder("verdicts").join("any name.jsonl");
    fs::write(&path, [&lines.join("\n"), ok, over, count].join("\n")).unwrap();
    assert_misses(&path, changes.len() + 3, &changes.map(|change| change.3));
}
