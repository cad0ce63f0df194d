//! Asks `ptxas` how many registers a kernel takes, which decides its occupancy and its largest block.

use std::path::Path;
use std::process::{Command, Stdio};

use tilesim_isa::feature::Architecture;
use tilesim_runtime::context::Resources;

pub fn resources(
    ptxas: &Path,
    ptx: &str,
    entry: &str,
    architecture: Architecture,
) -> Option<Resources> {
    let folder = tempfile::tempdir().ok()?;
    std::fs::write(folder.path().join("module.ptx"), ptx).ok()?;
    let output = Command::new(std::path::absolute(ptxas).ok()?)
        .args([
            "--verbose",
            &format!("--gpu-name={architecture}"),
            &format!("--entry={entry}"),
            "module.ptx",
        ])
        .current_dir(folder.path())
        .env_remove("LD_PRELOAD")
        .stdin(Stdio::null())
        .output()
        .ok()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let own = said.split_once(&format!("Function properties for {entry}\n"))?.1;
    let before = |words| own.split_once(words)?.0.rsplit(' ').next()?.parse().ok();
    Some(Resources { registers: before(" registers")?, local_bytes: before(" bytes stack frame")? })
}
