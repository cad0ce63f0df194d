use std::fs;

use crate::{Folder, SPLAT};

fn verdict(ok: bool) -> String {
    let expect = if ok { r#"{"ok": true}"# } else { r#"{"ok": false, "class": "ValueError"}"# };
    format!("{}, \"id\": \"{ok}\", \"expect\": {expect}}}\n", SPLAT.trim_end_matches('}'))
}

#[test]
fn the_last_line_counts_the_cases_of_every_folder() {
    let family = "mma_s32_s8_s8";
    let mut folder = Folder::new().with("splat_store.jsonl", verdict(true));
    for name in ["jsonl", "npz"].map(|extension| format!("{family}.{extension}")) {
        let path = tilesim_conformance::golden_folder().join("h100").join(&name);
        folder = folder.with(&name, fs::read(path).unwrap());
    }
    let cases =
        2 + fs::read_to_string(folder.path(&format!("{family}.jsonl"))).unwrap().lines().count();
    let outcome = folder.tilesim("conform . splat_store.jsonl");
    assert!(
        outcome.stdout.ends_with(&format!("\npassed {cases} of {cases}\n")),
        "{}",
        outcome.stdout
    );
    assert_eq!(outcome.status, 0);
}

#[test]
fn a_wrong_record_fails_and_is_shown() {
    let folder = Folder::new().with("splat_store.jsonl", verdict(true) + &verdict(false).repeat(7));
    for (arguments, shown) in [("conform .", 5), ("conform . --all", 7)] {
        let outcome = folder.tilesim(arguments);
        assert_eq!((outcome.status, outcome.stdout.matches("(id false)").count()), (1, shown));
        assert!(outcome.stdout.ends_with("\npassed 1 of 8\n"), "{}", outcome.stdout);
    }
}

#[test]
fn a_case_that_cannot_run_has_not_passed() {
    let outcome = Folder::new().with("novel_unit.jsonl", "{}\n").tilesim("conform .");
    assert_eq!((outcome.status, outcome.stdout.lines().last()), (3, Some("passed 0 of 1")));
}

#[test]
fn a_folder_without_cases_is_bad_input() {
    Folder::new().tilesim("conform .").assert_fails(2, "no golden cases");
    Folder::new().tilesim("conform absent").assert_fails(2, "absent: ");
}
