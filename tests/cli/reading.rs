//! Configs as people write and break them.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use tilesim::config::{Config, ConfigFile, Syntax, Verdict};

use crate::{Folder, SPLAT};

const MMA: &str = r#"{
  "op": "tcgen05_mma",
  "target": "b200",
  "m": 128, "n": 128,
  "k": 64,
  "lhs_dtype": "bfloat16",
  "rhs_dtype": "bfloat16",
  "lhs_memory_space": "smem",
  "lhs_swizzle": null,
  "lhs_tiling": [8, 64],
  "sparse": false
}"#;

const MMA_TOML: &str = r#"op = "tcgen05_mma"
target = "b200"
m = 128
n = 0x80
k = 6_4
lhs_dtype = "bf16"
rhs_dtype = "bf16"
lhs_swizzle = "none"
lhs_tiling = [8, 64]
"#;

const PIPELINE_TOML: &str = r#"op = "tpu_pipeline"
target = "tpu-v5e"

[[inputs]]
array_shape = [64, 128]
block_shape = [8, 128]
dtype = "f32"

[[outputs]]
array_shape = [64, 128]
block_shape = [8, 128]
dtype = "f32"
buffer_count = 1
"#;

fn read(bytes: impl AsRef<[u8]>) -> Vec<Result<Config, String>> {
    let file = ConfigFile::new(bytes.as_ref(), None);
    file.records(None).map(|record| record.map(|r| r.config).map_err(|e| e.to_string())).collect()
}

#[track_caller]
fn assert_error(text: &str, start: &str) {
    match &read(text)[..] {
        [Err(error)] => assert!(error.starts_with(start), "{error:?} is not {start:?}"),
        other => panic!("{other:?}"),
    }
}

#[test]
fn every_spelling_gives_the_same_config() {
    let expected = [Ok(serde_json::from_str::<Config>(MMA).unwrap())];
    let shouted = MMA.to_uppercase().replace("NULL", "null").replace("FALSE", "false");
    for text in [
        MMA,
        MMA_TOML,
        &shouted,
        &MMA.replace("bfloat16", "bf16"),
        &MMA.replace("128", "128.0"),
        &MMA.replace('{', r#"{"version": 1, "expect": {"anything": [1.5]},"#),
        &format!("[{MMA}]"),
        &format!("[[config]]\n{MMA_TOML}"),
    ] {
        assert_eq!(read(text), expected, "{text}");
        let windows = format!("\u{feff}\r\n{}\r\n\r\n", text.replace('\n', "\r\n"));
        assert_eq!(read(&windows), expected, "{text}");
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(read(utf16), expected, "{text}");
    }
}

#[test]
fn a_mistake_gets_its_line_and_cause() {
    for (right, wrong, error) in [
        ("sparse", "spares", "line 11: unknown field `spares`; did you mean `sparse`?"),
        ("lhs_dtype", "lhs_type", "line 6: unknown field `lhs_type`; did you mean `lhs_dtype`?"),
        ("sparse", "colour", "line 11: unknown field `colour`; expected one of acc_dtype, "),
        ("target", "taget", "line 3: unknown field `taget`; did you mean `target`?"),
        (
            "tcgen05_mma",
            "tcgen5_mma",
            "line 2: `op`: unknown operation `tcgen5_mma`; did you mean `tcgen05_mma`?",
        ),
        ("b200", "b20", "line 3: `target`: unknown target \"b20\""),
        (
            "bfloat16",
            "bflaot16",
            "line 6: `lhs_dtype`: unknown element type \"bflaot16\"; did you mean `bfloat16`?",
        ),
        (
            "smem",
            "register",
            "line 8: `lhs_memory_space`: unknown value `register`; did you mean `registers`?",
        ),
        (
            "\"smem\"",
            "3",
            "line 8: `lhs_memory_space`: expected one of smem, tmem, registers, but found the number 3",
        ),
        ("64,", "\"64\",", "line 5: `k`: expected an integer, but found string \"64\""),
        ("64,", "6.5,", "line 5: `k`: expected an integer, but found the number 6.5"),
        ("64,", "-64,", "line 5: `k`: -64 is negative"),
        ("64,", "18446744073709551616,", "line 5: `k`: 18446744073709551616 overflows"),
        (
            "null",
            "4294967424",
            "line 9: `lhs_swizzle`: 4294967424 overflows; the largest value is 4294967295",
        ),
        ("[8, 64]", "8", "line 10: `lhs_tiling`: expected a list, but found the number 8"),
        ("[8, 64]", "[8, 64, 1]", "line 10: `lhs_tiling`: expected a list of 2, but it has 3"),
        ("[8, 64]", "[8,\nnull]", "line 11: `lhs_tiling[1]`: expected an integer, but found null"),
        ("false", "[]", "line 11: `sparse`: expected a boolean, but found a list"),
        ("\"k\": 64,", "", "line 1: missing field `k`"),
        ("\"k\": 64,", "\"k\": 64, \"K\": 32,", "line 1: duplicate field `k`"),
        ("\"k\"", "\"OP\": \"wgmma\", \"k\"", "line 5: `op`: it is given twice"),
        (
            "\"k\"",
            "\"version\": 2, \"k\"",
            "line 5: `version`: this tilesim reads version 1, not 2; a newer",
        ),
        ("\"k\": 64,", "\"k\": 64", "line 6: invalid JSON at column 3: expected `,` or `}`"),
        ("false", "false,", "line 12: invalid JSON at column 1: a comma comes before"),
        ("false\n}", "fal", "line 11: the JSON ends in the middle of a record"),
    ] {
        assert_error(&MMA.replacen(right, wrong, 1), error);
    }
}

#[test]
fn a_value_of_the_wrong_kind_is_named_at_any_depth() {
    let copy = r#""op": "async_copy", "target": "h100""#;
    let pipeline = r#""op": "tpu_pipeline", "target": "tpu-v4""#;
    for (start, field, error) in [
        (copy, r#""transpose": [-1]"#, "`transpose[0]`: -1 is negative"),
        (copy, r#""swizzle": 1e999"#, "`swizzle`: expected an integer, but found the number 1e999"),
        (copy, r#""DType": 1.5"#, "`DType`: expected a string, but found the number 1.5"),
        (pipeline, r#""inputs": [[64]]"#, "`inputs[0]`: expected an object, but found a list"),
        (pipeline, r#""inputs": [{"a": 1, "A": 1}]"#, "`inputs[0]`: duplicate field `a`"),
    ] {
        assert_error(&format!("{{{start}, {field}}}"), &format!("line 1: {error}"));
    }
}

#[test]
fn toml_mistakes_get_their_lines_too() {
    assert!(read(PIPELINE_TOML)[0].is_ok());
    assert_error(
        &PIPELINE_TOML.replace("buffer_count", "buffers_count"),
        "line 13: `outputs[0]`: unknown field `buffers_count`; did you mean `buffer_count`?",
    );
    assert_error(&PIPELINE_TOML.replacen("dtype", "#", 1), "line 4: `inputs[0]`: missing field");
    assert_error(&MMA_TOML[..MMA_TOML.len() - 4], "line 9: invalid TOML: ");
}

#[test]
fn what_is_no_config_is_an_error() {
    for empty in ["", "\u{feff}\r\n", "[]"] {
        assert_error(empty, "line 1: there is no config");
    }
    assert_error("[3]", "line 1: a config must be an object");
    assert_error(
        "op,target\nwgmma,h100",
        "line 1: expected a JSON object, but found \"op,target\"",
    );
    assert_error(&("[".repeat(100_000) + &"]".repeat(100_000)), "line 1: the values are nested");
    assert_error(&format!("a = {}", "[".repeat(100_000)), "line 1: invalid TOML");
}

#[test]
fn the_other_lines_are_answered_wherever_one_is_cut() {
    let good = read(SPLAT).remove(0);
    for end in 1..SPLAT.len() {
        for after in 0..3 {
            let rest = format!("{SPLAT}\n").repeat(after);
            let mut records = read(format!("{SPLAT}\n\n{}\n{rest}", &SPLAT[..end]));
            let error = records.remove(1).unwrap_err();
            assert!(error.starts_with("line 3: the JSON ends"), "{end}: {error}");
            assert_eq!(records, vec![good.clone(); after + 1]);
        }
    }
}

#[test]
fn each_bad_line_gets_a_line_of_json_with_its_place() {
    let misspelt = SPLAT.replace("\"shape", "\"id\": \"Two\", \"shap");
    let lines = [SPLAT, &misspelt, &SPLAT.replace("128", "0"), SPLAT].join("\n");
    let outcome = Folder::new().with("a.jsonl", lines).tilesim("check --json a.jsonl");
    let message = "a.jsonl:2: unknown field `shap`; did you mean `shape`?";
    outcome.assert_fails(2, message);
    let [first, second, zero, last] = &outcome.json()[..] else { panic!("{}", outcome.stdout) };
    assert_eq!([&first["ok"], &zero["ok"], &last["ok"]], [true, false, true]);
    assert_eq!((&zero["file"], &zero["line"]), (&json!("a.jsonl"), &json!(3)));
    let expected = json!({
        "id": "Two", "ok": false, "class": "ConfigError", "message": message,
        "file": "a.jsonl", "line": 2,
    });
    assert_eq!(*second, expected);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_text_is_answered_within_its_lines(
        text in prop::sample::select(vec![MMA, MMA_TOML, PIPELINE_TOML, SPLAT]),
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        syntax in prop::sample::select(vec![None, Some(Syntax::Json), Some(Syntax::Toml)]),
    ) {
        let mut bytes = text.as_bytes().to_vec();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        let lines = bytes.split(|byte| b"\r\n".contains(byte)).count();
        for record in ConfigFile::new(&bytes, syntax).records(None) {
            match record {
                Ok(record) => prop_assert_eq!(Verdict::of(&record.config).ok, record.config.check().is_ok()),
                Err(error) => prop_assert!((1..=lines).contains(&error.line), "{}", error),
            }
        }
    }
}

#[test]
fn a_kernels_source_is_sent_to_the_command_that_runs_it() {
    for (file, advice) in [
        ("k.py", "`python -m tilesim --target TARGET k.py`"),
        ("k.cu", "`tilesim nvcc`"),
        ("k.ptx", "`tilesim run LAUNCH.json --ptx k.ptx --target TARGET`"),
    ] {
        let folder = Folder::new().with(file, "x = 1");
        for verb in ["check", "run", "explain"] {
            folder.tilesim(&format!("{verb} {file}")).assert_fails(2, advice);
        }
    }
    Folder::new().tilesim("--target h100 k.py").assert_fails(2, "`python -m tilesim --target");
}
