use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::{Folder, SPLAT};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn every_verdict_of_jax_is_given() {
    for name in tilesim_conformance::operations_with_verdicts() {
        let text = fs::read_to_string(format!("{ROOT}/conformance/golden/verdicts/{name}.jsonl"));
        let text = text.unwrap();
        let outcome = Folder::new().piping(&text, "check --json -");
        assert_eq!((outcome.status, &*outcome.stderr), (1, ""));
        let answers = outcome.json();
        assert_eq!(answers.len(), text.lines().count());
        for (line, answer) in text.lines().zip(answers) {
            let record: Value = serde_json::from_str(line).unwrap();
            let expect = &record["expect"];
            assert_eq!(answer["id"], record["id"]);
            assert_eq!(
                (&answer["ok"], &answer["class"]),
                (&expect["ok"], &expect["class"]),
                "{line}"
            );
            if expect["message"].is_string() {
                assert_eq!(answer["message"], expect["message"], "{line}");
            }
            if let Some(prefix) = expect["message_prefix"].as_str() {
                assert!(answer["message"].as_str().unwrap().starts_with(prefix), "{line}");
            }
        }
    }
}

#[test]
fn an_accepted_config_gets_only_its_id_and_ok() {
    let outcome = Folder::new().piping(SPLAT, "check --json -");
    assert_eq!((outcome.status, outcome.json()), (0, vec![json!({"id": null, "ok": true})]));
}

#[test]
fn a_refusal_prints_its_fix() {
    let config = include_str!("../../examples/configs/wide_copy.toml");
    let outcome = Folder::new().with("wide_copy.toml", config).tilesim("check wide_copy.toml");
    assert_eq!(outcome.status, 1);
    assert!(outcome.stdout.contains("= fix: "), "{}", outcome.stdout);
}

#[test]
fn the_target_option_replaces_or_supplies_the_target() {
    let folder = Folder::new().with("a.json", SPLAT.replace(r#""target": "h100", "#, ""));
    folder.tilesim("check a.json").assert_fails(2, "a.json:1: missing field `target`");
    assert_eq!(folder.tilesim("check a.json --target B200").status, 0);
    assert_eq!(folder.piping(SPLAT, "check - --target tpu-v4").status, 1);
    folder.tilesim("check a.json --target h10").assert_fails(2, "did you mean `h100`?");
}

#[test]
fn a_missing_file_does_not_stop_the_others() {
    let folder = Folder::new().with("b.json", SPLAT).with("c.json", SPLAT.replace("128", "100"));
    let outcome = folder.tilesim("check a.json b.json c.json");
    outcome.assert_fails(2, "error: a.json: ");
    assert!(outcome.stdout.starts_with("b.json:1: ok\nc.json:1: refused["), "{}", outcome.stdout);
    assert!(outcome.stdout.ends_with("\n1 ok, 1 refused, 1 unreadable\n"));
}

#[test]
fn bad_usage_is_status_2_and_help_is_not() {
    Folder::new().tilesim("check").assert_fails(2, "Usage: tilesim check");
    assert_eq!(Folder::new().tilesim("--help").status, 0);
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let folder = Folder::new().with("many.jsonl", format!("{SPLAT}\n").repeat(10_000));
    let mut command = Command::new(env!("CARGO_BIN_EXE_tilesim"));
    command.arg("check").arg(folder.path("many.jsonl"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &[][..]));
}
