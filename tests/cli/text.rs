//! Text on its way from users' files to the terminal.

use serde_json::json;

use crate::run::{npy, npz};
use crate::{Folder, SPLAT};

const CODES: &str = "\x1b[2J\x07\x7f\u{9b}\u{202e}\u{2066}";
const SHOWN: &str = r"\u001b[2J\u0007\u007f\u009b\u202e\u2066";
const LAUNCH: &str = r#"{"entry": "k", "grid": [1], "block": [1]}"#;

fn module(body: &str) -> String {
    format!(".version 8.7\n.target sm_90\n.address_size 64\n.entry k() {{\n{body}\n}}\n")
}

fn is_clean(text: &str) -> bool {
    !text.contains(['\x1b', '\x07', '\x7f', '\u{9b}', '\u{202e}', '\u{2066}'])
}

#[test]
fn no_command_passes_escape_codes_on() {
    let with = |key: &str| SPLAT.replace('{', &format!("{{{}: {}, ", json!(key), json!(CODES)));
    let printing = format!(
        ".version 8.7 .target sm_90 .address_size 64
         .extern .func (.param .b32 r) vprintf(.param .b64 f, .param .b64 a);
         .global .b8 text[] = {{{}, 0}};
         .entry k() {{ .reg .b64 f; .param .b64 p; .param .b64 q; .param .b32 r;
         cvta.global.u64 f, text; st.param.b64 [p], f; st.param.b64 [q], 0;
         call (r), vprintf, (p, q); }}",
        Vec::from_iter(CODES.bytes().map(|byte| byte.to_string())).join(", ")
    );
    let folder = Folder::new()
        .with("id.jsonl", with("id"))
        .with("key.json", with(CODES))
        .with("a.npz", npz(CODES, &npy("<c8", "", false, [0; 8])))
        .with("k.json", LAUNCH)
        .with("k.ptx", module(&format!("trap; // {CODES}")))
        .with("prints.ptx", printing);
    for command in [
        "check id.jsonl",
        "check key.json",
        "explain key.json",
        "fuzz --space key.json",
        "conform id.jsonl",
        "run id.jsonl -i a.npz",
        "run k.json --target h100",
        "run k.json --target h100 --ptx prints.ptx",
        &format!("check {CODES}"),
        &format!("run k.json {CODES}"),
    ] {
        for format in ["", "--json"] {
            let outcome = folder.tilesim(&format!("{command} {format}"));
            let text = outcome.stdout + &outcome.stderr;
            assert!(is_clean(&text) && text.contains("9b"), "{command:?} {format}: {text:?}");
        }
    }
    assert_eq!(folder.tilesim("check id.jsonl").stdout, format!("id.jsonl:1: {SHOWN}: ok\n"));
    assert_eq!(folder.tilesim("check id.jsonl --json").json()[0]["id"], CODES);
    let printed = folder.tilesim("run k.json --target h100 --ptx prints.ptx --json");
    assert_eq!(printed.json()[0]["printed"], CODES);
    // Python shows this text as it is.
    let finding = &folder.tilesim("run k.json --target h100 --json").json()[0]["findings"][0];
    assert!(is_clean(finding["report"].as_str().unwrap()), "{finding}");
}

#[test]
fn every_text_file_is_decoded_alike() {
    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
    }
    let encodings: [fn(&str) -> Vec<u8>; 4] = [
        |text| utf16(&text.replace('\n', "\r\n"), u16::to_le_bytes),
        |text| utf16(text, u16::to_be_bytes),
        |text| format!("\u{feff}{text}").into(),
        |text| text.replace('\n', "\r").into(),
    ];
    let verdict = SPLAT.replace('}', r#", "expect": {"ok": true}}"#);
    for encode in encodings {
        let module = module(".loc 1 2 0 // here\ntrap;") + ".file 1 \"k.cu\"\n";
        let folder = Folder::new()
            .with("k.json", encode(LAUNCH))
            .with("k.ptx", encode(&module))
            .with("k.cu", encode("// é\nstop(é);\n"))
            .with("v.jsonl", encode(&format!("{verdict}\n{verdict}\n")));
        folder.tilesim("run k.json --target h100").assert_fails(1, "2 | stop(é);");
        assert!(folder.tilesim("conform v.jsonl").stdout.ends_with("passed 2 of 2\n"));
    }
}
