//! Reads a PTX launch: `NAME.json`, with `NAME.ptx` and `NAME.npz` beside it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use tilesim_isa::decode_text;

use super::Stop;
use super::arrays::{self, MAX_ELEMENTS};
use super::replay::Forms;
use super::source::Source;
use crate::{Array, Dtype, Launch, PtxCall, Target};
use tilesim_runtime::inspect::{Capture, Settings};

const MAX_MODULE_MIB: u64 = 64;

/// Whether the text is that of a launch, and not of a config. It need not be whole.
pub fn is_launch(path: &Path, text: &str) -> bool {
    match serde_json::from_str::<BTreeMap<String, IgnoredAny>>(text) {
        Ok(fields) => {
            !fields.contains_key("op")
                && ["entry", "grid", "params"].iter().any(|it| fields.contains_key(*it))
        }
        Err(_) => {
            text.starts_with('{')
                && text.contains("\"entry\"")
                && path.with_extension("ptx").is_file()
        }
    }
}

/// `module` and `buffers` are the files to take instead of those beside the launch.
/// `files` gets each file that belongs to the launch.
pub fn read(
    source: Source,
    text: &str,
    module: Option<&Path>,
    buffers: Option<&Path>,
    target: Option<Target>,
    files: &mut Vec<PathBuf>,
) -> Result<(Capture, Forms), Stop> {
    let sibling = |given: Option<&Path>, extension, flag| match given {
        Some(path) => Ok(path.to_owned()),
        None if source.is_stdin() => {
            Err(Stop::bad_input(format!("a PTX launch on standard input needs {flag}")))
        }
        None => Ok(source.0.with_extension(extension)),
    };
    files.extend(module.into_iter().chain(buffers).map(Path::to_owned));
    files.extend(["ptx", "npz"].iter().filter_map(|&extension| sibling(None, extension, "").ok()));
    let mut call: PtxCall = serde_json::from_str(text)
        .map_err(|cause| Stop::bad_input(format!("{source}: {cause}")))?;
    let target = target.ok_or_else(|| {
        Stop::bad_input(format!("{source} is a PTX launch, which needs --target"))
    })?;
    let module_path = sibling(module, "ptx", "--ptx")?;
    let module = Source(&module_path).bytes(MAX_MODULE_MIB).map_err(Stop::bad_input)?;
    call.file = Some(module_path.display().to_string());
    let launch = Launch::of_ptx(target, decode_text(&module), call);
    let (buffers, forms) = match &launch.outputs[..] {
        [] => Default::default(),
        wanted => {
            read_buffers(&sibling(buffers, "npz", "--input")?, wanted).map_err(Stop::bad_input)?
        }
    };
    // A compiler may have named the source relative to where it ran.
    let read = |file: &str| {
        let places = [file.into(), module_path.with_file_name(file)];
        files.extend_from_slice(&places);
        places.iter().find_map(|place| tilesim_runtime::read_source(place.to_str()?))
    };
    Ok((Capture::new(launch, Settings::default(), None, [Vec::new(), buffers], read), forms))
}

/// A buffer is given as its bytes, or as an array of its own shape.
fn read_buffers(path: &Path, wanted: &[Array]) -> Result<(Vec<Vec<u8>>, Forms), String> {
    let (mut buffers, mut forms) = (Vec::new(), Forms::new());
    let mut stored = BTreeMap::from_iter(arrays::read(path)?);
    for Array { name, dtype, shape, .. } in wanted {
        let name = name.clone().unwrap_or_default();
        let in_array = |cause: String| format!("{}: array `{name}`: {cause}", path.display());
        let array = stored
            .remove(&name)
            .ok_or_else(|| in_array("the launch needs it, but it is not there".into()))?;
        let bytes = dtype.bytes(shape).filter(|&bytes| bytes <= 8 * MAX_ELEMENTS);
        let bytes =
            bytes.ok_or_else(|| in_array(format!("{dtype}{shape:?} is too large")))? as usize;
        buffers.push(match array.flat_bytes() {
            Some(raw) if raw.len() == bytes => {
                forms.insert(name, (Dtype::Uint(8), vec![bytes]));
                raw
            }
            Some(raw) if shape[..] != [raw.len() as u64] => {
                return Err(in_array(format!(
                    "{dtype}{shape:?} has {bytes} bytes, but this has {}",
                    raw.len()
                )));
            }
            _ => array.into_tensor(*dtype, shape).map_err(in_array)?.to_bytes(),
        });
    }
    Ok((buffers, forms))
}
