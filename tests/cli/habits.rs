//! What every command has in common.

use serde_json::json;

use crate::{COPY, Folder, SPLAT};

const COMMANDS: [&str; 6] = ["check", "run", "explain", "conform", "fuzz", "completions"];

#[test]
fn every_help_has_an_example() {
    for command in COMMANDS {
        let help = Folder::new().tilesim(&format!("{command} --help")).stdout;
        let (_, examples) = help.split_once("\nExample").unwrap();
        assert!(examples.contains(&format!("tilesim {command} ")), "{help}");
    }
}

#[test]
fn completions_know_the_commands_and_their_options() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Folder::new().tilesim(&format!("completions {shell}")).stdout;
        assert!(COMMANDS.iter().chain(&["step-limit"]).all(|word| script.contains(word)));
    }
}

#[test]
fn every_command_answers_standard_input_in_json_and_a_pipe_gets_nothing_else() {
    let verdict = format!(r#"{}, "expect": {{"ok": true}}}}"#, SPLAT.trim_end_matches('}'));
    for (command, stdin, pointer, expected) in [
        ("check -", COPY, "/ok", json!(true)),
        ("run -", COPY, "/results/0/shape", json!([8, 32])),
        ("explain -", COPY, "/ok", json!(true)),
        ("conform -", &verdict, "/files", json!([{"file": "<stdin>", "passed": 1, "cases": 1}])),
        ("fuzz --replay -", COPY, "/failures", json!([])),
    ] {
        let outcome = Folder::new().piping(stdin, &format!("{command} --json"));
        assert_eq!((outcome.status, &*outcome.stderr), (0, ""), "{command}");
        let [answer] = &outcome.json()[..] else { panic!("{}", outcome.stdout) };
        assert_eq!(answer.pointer(pointer), Some(&expected), "{answer}");

        let plain = Folder::new().piping(stdin, command);
        assert!(!plain.stdout.contains(['\x1b', '\r']) && plain.stderr.is_empty(), "{command}");
    }
}

#[test]
fn a_failure_is_json_too() {
    for command in ["run", "explain", "conform"] {
        let outcome = Folder::new().tilesim(&format!("{command} absent --json"));
        let answer = &outcome.json()[0];
        assert_eq!((outcome.status, &answer["ok"]), (2, &json!(false)));
        assert!(answer["error"].as_str().unwrap().starts_with("absent: "), "{answer}");
    }
}

#[test]
fn a_ptx_launch_on_standard_input_gives_its_finding_as_json() {
    let module = ".version 8.0\n.target sm_90\n.address_size 64\n.entry stops() {\ntrap;\n}";
    let folder = Folder::new().with("k.ptx", module);
    let launch = r#"{"entry": "stops", "grid": [1], "block": [1]}"#;
    folder.piping(launch, "run - --target h100").assert_fails(2, "needs --ptx");
    let outcome = folder.piping(launch, "run - --target h100 --ptx k.ptx --json");
    let finding = &outcome.json()[0]["findings"][0];
    assert_eq!((outcome.status, &finding["kind"]), (1, &json!("assertion")));
    assert!(finding["report"].as_str().unwrap().contains("k.ptx:5"), "{finding}");
    assert_eq!((&finding["file"], &finding["line"]), (&json!("k.ptx"), &json!(5)));
    assert_eq!(finding["where"], "warp 0 (warpgroup 0) of block (0, 0, 0)");

    let manual = include_str!("../../docs/reference/formats.md");
    let rows = manual.lines().skip_while(|line| !line.starts_with("| Key |")).skip(2);
    let cells = rows.map_while(|row| row.split('|').nth(1));
    let mut keys: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    keys.sort_unstable();
    assert_eq!(keys, Vec::from_iter(finding.as_object().unwrap().keys()));
}
