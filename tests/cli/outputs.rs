//! What writing an output may not cost.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use crate::run::{npy, npz};
use crate::{COPY, Folder};

const TILESIM: &str = env!("CARGO_BIN_EXE_tilesim");
/// Each lacks the path of an output.
const WRITERS: [&str; 5] = [
    "run c.json --output",
    "explain c.json --svg",
    "run k.json --target h100 --output",
    "run k.json --target h100 --timeline",
    "run k.json --target h100 --page",
];

fn folder() -> Folder {
    let module = ".version 8.0\n.target sm_90\n.address_size 64\n.file 1 \"k.cu\"\n\
                  .entry k(.param .u64 x) {\n.loc 1 1 0\nret;\n}";
    let launch = r#"{"entry": "k", "grid": [1], "block": [1],
        "params": [{"buffer": "x", "dtype": "uint8", "shape": [4]}]}"#;
    Folder::new()
        .with("c.json", COPY)
        .with("gmem.npy", npy("|i1", "8, 32", false, [1; 256]))
        .with("k.json", launch)
        .with("k.ptx", module)
        .with("k.cu", "return;")
        .with("k.npz", npz("x", &npy("|u1", "4,", false, [1; 4])))
}

impl Folder {
    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn count(&self) -> usize {
        fs::read_dir(self.path("")).unwrap().count()
    }

    /// `$0` is the command.
    fn shell(&self, script: &str) -> Option<i32> {
        let mut shell = Command::new("sh");
        shell.args(["-c", script, TILESIM]).current_dir(&self.0).output().unwrap().status.code()
    }
}

#[test]
fn no_input_is_replaced_under_any_name() {
    for (command, input) in [
        ("run c.json -o", "c.json"),
        ("run c.json -i gmem=gmem.npy -o", "gmem.npy"),
        ("explain c.json --svg", "c.json"),
        ("run k.json --target h100 --timeline", "k.json"),
        ("run k.json --target h100 --page", "k.ptx"),
        ("run k.json --target h100 --page", "k.cu"),
        ("run k.json --target h100 -o", "k.npz"),
    ] {
        let folder = folder();
        let before = folder.read(input);
        symlink(input, folder.path("soft")).unwrap();
        fs::hard_link(folder.path(input), folder.path("hard")).unwrap();
        for name in [input, &format!("./{input}"), "soft", "hard"] {
            folder.tilesim(&format!("{command} {name}")).assert_fails(2, "would replace the input");
            assert_eq!(folder.read(input), before);
        }
    }
    assert_eq!(folder().shell("$0 run - -o c.json < c.json"), Some(2));
}

#[test]
fn two_outputs_cannot_share_a_file() {
    let folder = folder();
    symlink("a", folder.path("link")).unwrap();
    let run = |a, b| folder.tilesim(&format!("run k.json --target h100 -o {a} --page {b}"));
    for other in ["a", "./a", "link"] {
        run("a", other).assert_fails(2, "--output and --page name the same file");
    }
    assert_eq!(run("/dev/null", "/dev/null").status, 0);
}

#[test]
fn an_unwritable_output_is_told_before_the_run() {
    let folder = folder().with("locked", "old");
    fs::set_permissions(folder.path("locked"), Permissions::from_mode(0o444)).unwrap();
    symlink("loop", folder.path("loop")).unwrap();
    let paths = ["absent/out", "absent/", ".", "locked", "locked/out", "loop"];
    let commands = WRITERS.iter().flat_map(|writer| paths.map(|path| (*writer, path)));
    let fuzz = ["locked", "locked/below"].map(|path| ("fuzz --cases 9 --directory", path));
    for (command, path) in commands.chain(fuzz) {
        let outcome = folder.tilesim(&format!("{command} {path}"));
        outcome.assert_fails(2, &format!("cannot write {path}: "));
        assert!(outcome.stdout.is_empty() && !outcome.stderr.contains(".tmp"), "{command} {path}");
    }
    assert_eq!(folder.read("locked"), b"old");
}

#[test]
fn modes_and_links_stay() {
    for writer in WRITERS {
        let folder =
            folder().with("private", "").with("short", "").with("long", vec![b'x'; 1 << 20]);
        fs::set_permissions(folder.path("private"), Permissions::from_mode(0o640)).unwrap();
        fs::create_dir(folder.path("links")).unwrap();
        symlink("../private", folder.path("links/soft")).unwrap();
        symlink("../made", folder.path("links/dangling")).unwrap();
        fs::hard_link(folder.path("short"), folder.path("links/short")).unwrap();
        fs::hard_link(folder.path("long"), folder.path("links/long")).unwrap();
        for name in ["plain", "links/soft", "links/dangling", "links/short", "links/long"] {
            assert_eq!(folder.tilesim(&format!("{writer} {name}")).status, 0);
        }
        for name in ["private", "made", "short", "long"] {
            assert!(folder.read(name) == folder.read("plain"), "{writer} {name}");
        }
        assert_eq!(folder.path("private").metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }
}

#[test]
fn streams_are_written_to() {
    for writer in WRITERS {
        let folder = folder();
        let script = format!(
            "set -e; $0 {writer} plain; $0 {writer} /dev/null --json > /dev/null
             $0 {writer} /dev/stdout | cat > piped
             printf old > log; $0 {writer} /dev/stdout >> log
             mkfifo fifo; exec 3<> fifo 4< fifo; cat <&4 3>&- > poured & $0 {writer} fifo; exec 3>&-; wait"
        );
        assert_eq!(folder.shell(&script), Some(0), "{writer}");
        let plain = folder.read("plain");
        assert!(folder.read("piped") == plain && folder.read("poured") == plain, "{writer}");
        assert!(folder.read("log") == [b"old", &plain[..]].concat(), "{writer}");
        assert!(folder.path("fifo").metadata().unwrap().file_type().is_fifo());
    }
    folder()
        .tilesim("explain c.json --json --svg /dev/stdout")
        .assert_fails(2, "both write to standard output");
}

#[test]
fn a_failed_write_leaves_what_was_there() {
    let folder = folder().with("alone", "old").with("linked", "old");
    fs::hard_link(folder.path("linked"), folder.path("twin")).unwrap();
    let before = folder.count();
    for name in ["alone", "linked"] {
        assert_eq!(folder.shell(&format!("ulimit -f 1; $0 run c.json -o {name}")), Some(2));
        assert_eq!((folder.read(name), folder.count()), (b"old".to_vec(), before));
    }
}

#[test]
fn a_signal_during_a_write_leaves_no_temporary_file() {
    let config = COPY.replacen("[8, 32]", "[512, 4096]", 1);
    for signal in [2, 15] {
        let folder = Folder::new().with("c.json", &config).with("out.npz", "old");
        fs::set_permissions(folder.path("out.npz"), Permissions::from_mode(0o600)).unwrap();
        let mut command = Command::new(TILESIM);
        command.args(["run", "c.json", "-o", "out.npz"]).current_dir(&folder.0);
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        let temporary = loop {
            let files = fs::read_dir(folder.path("")).unwrap().flatten();
            let hidden = files.filter(|file| file.file_name().as_encoded_bytes()[0] == b'.');
            match hidden.flat_map(|file| file.metadata()).find(|file| file.len() > 0) {
                Some(file) => break file,
                None => assert!(child.try_wait().unwrap().is_none(), "the write was missed"),
            }
        };
        folder.shell(&format!("kill -{signal} {}", child.id()));
        let status = child.wait().unwrap();
        assert!(status.signal() == Some(signal) || status.success(), "{status}");
        assert_eq!((folder.count(), temporary.permissions().mode() & 0o077), (2, 0));
    }
}
