//! A file named on the command line, where `-` is standard input.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::config::{ConfigFile, Syntax};
use tilesim_runtime::inspect::{MAGIC, MAX_MIB};

pub const MAX_CONFIG_FILE_MIB: u64 = 256;

#[derive(Clone, Copy)]
pub struct Source<'a>(pub &'a Path);

impl Source<'_> {
    pub fn is_stdin(self) -> bool {
        self.0 == Path::new("-")
    }

    /// The error names the file.
    pub fn bytes(self, limit_mib: u64) -> Result<Vec<u8>, String> {
        self.bytes_up_to(|_| limit_mib)
    }

    /// Those of a capture, or of configs.
    pub fn runnable(self) -> Result<Vec<u8>, String> {
        self.refuse_code()?;
        self.bytes_up_to(|start| if start == MAGIC { MAX_MIB } else { MAX_CONFIG_FILE_MIB })
    }

    /// `limit_mib` gets the file's first bytes.
    fn bytes_up_to(self, limit_mib: impl Fn(&[u8]) -> u64) -> Result<Vec<u8>, String> {
        let read = || {
            let mut input: Box<dyn Read> =
                if self.is_stdin() { Box::new(io::stdin()) } else { Box::new(File::open(self.0)?) };
            let mut bytes = Vec::new();
            input.by_ref().take(MAGIC.len() as u64).read_to_end(&mut bytes)?;
            let limit_mib = limit_mib(&bytes);
            input.take(limit_mib << 20).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > limit_mib << 20 {
                return Err(io::Error::other(format!("it is larger than {limit_mib} MiB")));
            }
            Ok(bytes)
        };
        read().map_err(|cause: io::Error| format!("{self}: {cause}"))
    }

    pub fn configs(self) -> Result<ConfigFile, String> {
        self.refuse_code()?;
        Ok(self.configs_in(&self.bytes(MAX_CONFIG_FILE_MIB)?))
    }

    /// Read as a config, a kernel's source would only get a complaint about its syntax.
    fn refuse_code(self) -> Result<(), String> {
        let advice = match self.0.extension().and_then(|extension| extension.to_str()) {
            Some("py") => format!("Python; run `python -m tilesim --target TARGET {self}`"),
            Some("cu") => "CUDA C++; build it with `tilesim nvcc`, and run `tilesim exec`".into(),
            Some("ptx") => format!(
                "PTX, which needs a launch with its `entry`, `grid`, `block` and `params`; \
                 run `tilesim run LAUNCH.json --ptx {self} --target TARGET`"
            ),
            _ => return Ok(()),
        };
        Err(format!("{self} is not a config but {advice}"))
    }

    pub fn configs_in(self, bytes: &[u8]) -> ConfigFile {
        let extension = self.0.extension().unwrap_or_default().to_ascii_lowercase();
        let syntax = match extension.to_str() {
            Some("toml") => Some(Syntax::Toml),
            Some("json" | "jsonl" | "ndjson") => Some(Syntax::Json),
            _ => None,
        };
        ConfigFile::new(bytes, syntax)
    }
}

impl fmt::Display for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_stdin() { f.write_str("<stdin>") } else { self.0.display().fmt(f) }
    }
}
