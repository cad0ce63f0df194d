//! Finds out, before the work, whether a command's outputs can be written without loss.

use std::path::{Path, PathBuf};

use super::Stop;
use super::answer::Answer;
use super::source::Source;
use tilesim_runtime::files::replace::{self, Identity};
use tilesim_runtime::files::signals;

/// Each output comes with the option that names it.
pub fn prepare(
    outputs: &[(&str, &Option<PathBuf>)],
    inputs: &[PathBuf],
    answer: &mut Answer,
) -> Result<(), Stop> {
    let outputs: Vec<_> =
        outputs.iter().filter_map(|&(option, path)| Some((option, path.as_deref()?))).collect();
    if !outputs.is_empty() {
        signals::take_over().map_err(Stop::bad_input)?;
    }
    for (at, &(option, path)) in outputs.iter().enumerate() {
        let refuse = |cause| Err(Stop::cannot_write(path, cause));
        spare(path, inputs).or_else(refuse)?;
        if let Some((other, _)) = outputs[..at].iter().find(|other| clash(path, other.1)) {
            return refuse(format!("{other} and {option} name the same file"));
        }
        replace::check(path).or_else(|cause| refuse(cause.to_string()))?;
        if replace::is_stdout(path) && Identity::of(path) != Identity::of(Path::new("/dev/null")) {
            if answer.is_json() {
                return refuse(format!(
                    "--json and {option} both write to standard output; give {option} a file"
                ));
            }
            answer.leave_stdout();
        }
    }
    Ok(())
}

/// Fails if writing `output` would replace one of `inputs`.
pub fn spare(output: &Path, inputs: &[PathBuf]) -> Result<(), String> {
    let is_lost = |input: &Source| {
        let path = if input.is_stdin() { Path::new("/dev/stdin") } else { input.0 };
        path.exists() && clash(output, path)
    };
    match inputs.iter().map(|path| Source(path)).find(is_lost) {
        Some(input) => Err(format!("that would replace the input {input}; choose another name")),
        None => Ok(()),
    }
}

/// A device or a pipe has no content to lose.
fn clash(a: &Path, b: &Path) -> bool {
    (a.is_file() || !a.exists()) && Identity::of(a).is_some_and(|a| Some(a) == Identity::of(b))
}
