//! `tilesim nvcc` and `tilesim exec`. They are in the Python package, as are `nvcc` and the runtime's stand-in.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::{Status, Stop};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Arguments {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    rest: Vec<OsString>,
}

/// Returns only if it fails.
pub fn hand_over(
    verb: &str,
    arguments: &Arguments,
    python: Option<OsString>,
) -> Result<Status, Stop> {
    let python = python.ok_or_else(|| {
        Stop::bad_input(format!(
            "`tilesim {verb}` comes with the Python package: pip install 'tilesim[cuda]'"
        ))
    })?;
    let cause = Command::new(&python)
        .args(["-P", "-m", "tilesim._cuda", verb])
        .args(&arguments.rest)
        .exec();
    Err(Stop::bad_input(format!("cannot start {}: {cause}", python.display())))
}
