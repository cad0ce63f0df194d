//! A file named on the command line, where `-` is standard input.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::config::{ConfigFile, Syntax};

const MAX_CONFIG_FILE_MIB: u64 = 256;

#[derive(Clone, Copy)]
pub struct Source<'a>(pub &'a Path);

impl Source<'_> {
    fn is_stdin(self) -> bool {
        self.0 == Path::new("-")
    }

    /// The error names the file.
    pub fn bytes(self, limit_mib: u64) -> Result<Vec<u8>, String> {
        let read = || {
            let input: Box<dyn Read> =
                if self.is_stdin() { Box::new(io::stdin()) } else { Box::new(File::open(self.0)?) };
            let mut bytes = Vec::new();
            if input.take((limit_mib << 20) + 1).read_to_end(&mut bytes)? as u64 > limit_mib << 20 {
                return Err(io::Error::other(format!("it is larger than {limit_mib} MiB")));
            }
            Ok(bytes)
        };
        read().map_err(|cause: io::Error| format!("{self}: {cause}"))
    }

    pub fn configs(self) -> Result<ConfigFile, String> {
        let extension = self.0.extension().unwrap_or_default().to_ascii_lowercase();
        let syntax = match extension.to_str() {
            Some("toml") => Some(Syntax::Toml),
            Some("json" | "jsonl" | "ndjson") => Some(Syntax::Json),
            _ => None,
        };
        Ok(ConfigFile::new(&self.bytes(MAX_CONFIG_FILE_MIB)?, syntax))
    }
}

impl fmt::Display for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_stdin() { f.write_str("<stdin>") } else { self.0.display().fmt(f) }
    }
}
