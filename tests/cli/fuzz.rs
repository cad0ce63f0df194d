use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::Folder;

const TILES: &str = r#"op = "wgmma"
lhs_dtype = "bf16"
rhs_dtype = "bf16"
k = 64
[choices]
m = [32, 64]
n = { from = 32, to = 320, step = 32 }
"#;

fn report(folder: &Folder, arguments: &str) -> Value {
    let outcome = folder.tilesim(&format!("fuzz --json {arguments}"));
    assert_eq!(outcome.status, 0, "{}{}", outcome.stdout, outcome.stderr);
    outcome.json().remove(0)
}

#[test]
fn shards_add_up_to_the_whole_and_leave_no_files() {
    let folder = Folder::new();
    let run =
        |shard| report(&folder, &format!("--target H100 --seed 4 --cases 301 --shard {shard}"));
    let [whole, even, odd] = ["0/1", "0/2", "1/2"].map(run);
    assert_eq!(whole, run("0/1"));
    assert_eq!((&even["cases"], &odd["cases"]), (&json!(151), &json!(150)));
    for (rule, count) in whole["rules"].as_object().unwrap() {
        let part = |report: &Value| report["rules"][rule].as_u64().unwrap_or(0);
        assert_eq!(part(&even) + part(&odd), *count);
    }
    let operations: Vec<_> = whole["features"].as_object().unwrap().keys().collect();
    assert_eq!(operations, ["async_copy", "splat_store", "tensor_copy", "wgmma"]);
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 0);
}

#[test]
fn the_legal_configs_of_a_space_are_listed_and_run() {
    let folder = Folder::new().with("tiles.toml", TILES);
    let listed = folder.tilesim("fuzz --space tiles.toml --list");
    let sizes: Vec<_> = listed.json().iter().map(|it| json!([it["m"], it["n"]])).collect();
    assert_eq!(sizes, [64, 128, 192, 256].map(|n| json!([64, n])));
    assert_eq!(
        folder.piping(&listed.stdout, "fuzz --replay - --json").json()[0]["counts"]["passed"],
        4
    );
    let counts = &report(&folder, "--space tiles.toml")["counts"];
    assert_eq!((&counts["passed"], &counts["refused"]), (&json!(4), &json!(16)));
}

#[test]
fn a_choice_can_be_part_of_a_field() {
    let space = r#"{"op": "block_spec", "target": "tpu-v5e", "dtype": "f32", "array_shape": [64, 256],
        "block_shape": [8, 0], "choices": {"block_shape[1]": [64, 128, 200, 256]}}"#;
    let listed = Folder::new().piping(space, "fuzz --space - --list").json();
    assert_eq!(Vec::from_iter(listed.iter().map(|it| &it["block_shape"][1])), [128, 256]);
}

#[test]
fn a_partial_space_narrows_what_is_drawn() {
    let folder = Folder::new().with("s.json", r#"{"choices": {"dtype": ["i8", "f16"]}}"#);
    let report = report(&folder, "--space s.json --op async_copy --cases 100");
    let features = report["features"]["async_copy"].as_object().unwrap().keys();
    let types: Vec<_> = features.filter(|it| it.starts_with("dtype")).collect();
    assert_eq!(types, ["dtype=float16", "dtype=int8"]);
    folder.tilesim("fuzz --space s.json --op async_copy --list").assert_fails(2, "--list needs");
}

#[test]
fn a_run_that_tests_nothing_is_no_pass() {
    for (from, to, status, cause) in [
        ("[32, 64]", "[]", 2, "tiles.toml:6: `choices.m`: it has no values, so the space is empty"),
        ("[32, 64]", "[32]", 1, "refused"),
        ("[32, 64]", r#"[64, "x"]"#, 2, "tiles.toml:6: `m`: expected an integer"),
        ("k = 64", "k = 64\nrhs_swizle = 64", 2, "did you mean `rhs_swizzle`?"),
        ("step = 32", "step = 0", 2, "at most 65536 values"),
    ] {
        let folder = Folder::new().with("tiles.toml", TILES.replace(from, to));
        folder.tilesim("fuzz --space tiles.toml").assert_fails(status, cause);
        folder.tilesim("fuzz --space tiles.toml --list").assert_fails(status, cause);
    }
    let folder = Folder::new();
    folder.tilesim("fuzz --op wgmma --target b200").assert_fails(2, "b200 has no `wgmma`");
    folder.tilesim("fuzz --shard 2/2").assert_fails(2, "from 0 to N - 1");
    folder.tilesim("fuzz --cases 1 --shard 1/2").assert_fails(2, "no case was run");
}

#[cfg(unix)]
#[test]
fn an_interrupted_run_goes_on_where_it_was() {
    let (folder, mut cases) = (Folder::new(), Vec::new());
    for _ in 0..2 {
        let kept = || {
            let files = fs::read_dir(folder.path("tilesim-fuzz")).ok()?.flatten();
            let mut named = files.filter(|it| it.path().extension().is_some());
            fs::read(named.next()?.path()).ok()
        };
        let (before, mut command) = (kept(), Command::new(env!("CARGO_BIN_EXE_tilesim")));
        command.args(["fuzz", "--json", "--cases", "1000000000"]).current_dir(folder.path(""));
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        while kept() == before {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        Command::new("sh").arg("-c").arg(format!("kill -INT {}", child.id())).status().unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(130));
        let resumed = cases.last().map_or(String::new(), |n| format!("resuming after {n} cases\n"));
        assert_eq!(String::from_utf8_lossy(&output.stderr), resumed);
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        cases.push(report["cases"].as_u64().unwrap());
    }
    assert!(0 < cases[0] && cases[0] < cases[1]);
}
