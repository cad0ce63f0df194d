//! Finds the families in a folder, and hands each to its replay.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::family::{self, Record};
use crate::{Case, Miss, Outcome, ReadError, mma, published, scalar, verdict, warp, wgmma};

/// The project's own golden data, in the source tree that this was built from.
pub fn golden_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("golden")
}

/// Replays every case in a folder and the folders below it, or in one family, given either file.
///
/// Cases reach `report` in the order of their files' names. A damaged file gives cases that have
/// not passed; the error is for a `path` that cannot be read or has no cases at all.
pub fn run(path: &Path, mut report: impl FnMut(Case)) -> Result<(), ReadError> {
    let mut families = BTreeSet::new();
    find_families(path, &mut families, &mut BTreeSet::new())?;
    if families.is_empty() {
        return Err(ReadError::new(path, "no golden cases here: expected NAME.jsonl files"));
    }
    for path in families {
        let is_lone = path.extension().is_some_and(|extension| extension == "npz");
        match family::name(&path) {
            _ if path.extension().is_some_and(|extension| extension == "ptx") => report(Case {
                outcome: crate::launch::replay(&path),
                id: None,
                line: 1,
                file: path.clone(),
            }),
            scalar::SAMPLES if is_lone => scalar::replay_samples(&path, &mut report),
            _ if is_lone => published::replay(&path, &mut report),
            name => family::replay(&path, replay_of(name).unwrap_or(other), &mut report),
        }
    }
    Ok(())
}

/// Replays lines of verdicts that are in no file. Their cases have `name` in its place.
pub fn run_verdicts(name: &str, lines: &[u8], mut report: impl FnMut(Case)) {
    family::replay_lines(Path::new(name), lines, other, &mut report);
}

fn replay_of(family: &str) -> Option<fn(&Record) -> Outcome> {
    Some(match family.split_once('_')? {
        ("tma", "load" | "load_stride0" | "im2col") => crate::tma::load,
        ("tma", "store") => crate::tma::store,
        ("tma", "reduce") => crate::tma::reduce,
        ("tma", "convert") => crate::tma::convert,
        ("encode", "tiled") => crate::encode_tiled::replay,
        ("mma", _) => mma::replay,
        ("wgmma", "desc") => wgmma::replay_descriptors,
        ("scalar", _) => scalar::replay,
        ("ptx", _) => crate::snippet::replay,
        ("warp", "shfl") => warp::shuffle,
        ("warp", "matrix") => warp::matrix,
        _ => return None,
    })
}

/// Verdicts may be in a file of any name.
fn other(record: &Record) -> Outcome {
    if ["op", "expect"].iter().any(|key| record.fields.get(key).is_some()) {
        return verdict::replay(record);
    }
    Err(Miss::CannotRun(format!("`{}` is not a family that tilesim knows", record.family())))
}

fn find_families(
    path: &Path,
    families: &mut BTreeSet<PathBuf>,
    visited: &mut BTreeSet<PathBuf>,
) -> Result<(), ReadError> {
    let unreadable = |cause| ReadError::new(path, cause);
    if path.is_dir() {
        // Links can make a cycle.
        if visited.insert(path.canonicalize().map_err(unreadable)?) {
            for entry in fs::read_dir(path).map_err(unreadable)? {
                find_families(&entry.map_err(unreadable)?.path(), families, visited)?;
            }
        }
        return Ok(());
    }
    fs::symlink_metadata(path).map_err(unreadable)?;
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("jsonl") => families.insert(path.into()),
        Some("ptx") if path.with_extension("json").is_file() => families.insert(path.into()),
        Some("json") if path.with_extension("ptx").is_file() => {
            families.insert(path.with_extension("ptx"))
        }
        Some("npz") if published::is_family(family::name(path)) => families.insert(path.into()),
        Some("npz") if family::name(path) == scalar::SAMPLES => families.insert(path.into()),
        // Arrays that have lost their lines must not go unnoticed.
        Some("npz") if replay_of(family::name(path)).is_some() => {
            families.insert(path.with_extension("jsonl"))
        }
        _ => false,
    };
    Ok(())
}
