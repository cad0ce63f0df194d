//! The `tilesim` command, as a process.

mod check;
mod conform;
mod explain;
mod fuzz;
mod habits;
#[cfg(unix)]
mod outputs;
mod ptx;
mod reading;
mod run;
mod text;

use std::fs;
use std::path::PathBuf;

use assert_cmd::Command;
use serde_json::Value;
use tempfile::TempDir;

const SPLAT: &str =
    r#"{"op": "splat_store", "target": "h100", "shape": [128], "dtype": "float32"}"#;

const COPY: &str = r#"{"op": "async_copy", "target": "h100", "dtype": "float32",
    "gmem_shape": [8, 32], "slice_shape": [8, 32], "swizzle": 128}"#;

/// A folder to run the command in.
struct Folder(TempDir);

struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Folder {
        Folder(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn with(self, name: &str, content: impl AsRef<[u8]>) -> Folder {
        fs::write(self.path(name), content).unwrap();
        self
    }

    fn tilesim(&self, arguments: &str) -> Outcome {
        self.piping("", arguments)
    }

    fn piping(&self, stdin: &str, arguments: &str) -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tilesim"));
        command.current_dir(&self.0).args(arguments.split_whitespace()).write_stdin(stdin);
        let output = command.output().unwrap();
        Outcome {
            status: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Outcome {
    fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn assert_fails(&self, status: i32, cause: &str) {
        assert!(self.stderr.contains(cause), "no {cause:?} in {:?}", self.stderr);
        assert_eq!(self.status, status, "{}", self.stderr);
    }
}
