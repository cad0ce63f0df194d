//! A capture's file: a ZIP archive of `capture.json` and raw arrays. See docs/reference/formats.md.

use std::io::{self, BufWriter, Cursor, Read, Write};
use std::path::Path;

use tilesim_isa::gpu::ByteSet;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use super::Capture;
use crate::Launch;
use crate::files::replace::replace;

pub const MAGIC: &[u8] = b"PK";
/// For the file, and for its arrays and the outputs together.
pub const MAX_MIB: u64 = 2048;
const MAX_RECORD_BYTES: u64 = 128 << 20;
const MAX_ARRAYS: usize = 1 << 16;
const RECORD: &str = "capture.json";

/// One of a launch's buffers.
struct Member {
    is_input: bool,
    /// Absent if it has no contents at the start.
    name: Option<String>,
    bytes: u64,
}

/// In the order of [`crate::Buffers`], inputs first.
fn members(launch: &Launch) -> Result<Vec<Member>, String> {
    if launch.devices().saturating_mul(launch.inputs.len() + launch.outputs.len() + 1) > MAX_ARRAYS
    {
        return Err(format!("a capture may have {MAX_ARRAYS} arrays, and this has more"));
    }
    let (mut members, mut total) = (Vec::new(), 0u64);
    for (is_input, role, arrays) in
        [(true, "input", &launch.inputs), (false, "output", &launch.outputs)]
    {
        for device in 0..launch.devices() {
            for (at, array) in arrays.iter().enumerate() {
                let is_stored = if is_input {
                    launch.alias_of(at).is_none()
                } else {
                    launch.starts_defined(at)
                };
                let bytes = array.dtype.bytes(&array.shape).unwrap_or(u64::MAX);
                total = total.saturating_add(if is_stored || !is_input { bytes } else { 0 });
                let name = is_stored.then(|| format!("device{device}/{role}{at}"));
                members.push(Member { is_input, name, bytes });
            }
        }
    }
    if total > MAX_MIB << 20 {
        return Err(format!("its arrays have {total} bytes, but a capture may have {MAX_MIB} MiB"));
    }
    Ok(members)
}

/// The member that has a bit for each byte of an output, and that output's size.
fn bitmap_of(launch: &Launch, output: usize) -> Result<(String, usize), String> {
    let size = launch.outputs.get(output).and_then(|array| array.dtype.bytes(&array.shape));
    let size =
        size.ok_or_else(|| format!("it marks output {output} as unwritten, but has none"))?;
    Ok((format!("device0/unwritten{output}"), size as usize))
}

impl Capture {
    /// Replaces `path` only once the new file is complete.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let members = members(&self.launch).map_err(io::Error::other)?;
        replace(path, |file| {
            let mut archive = ZipWriter::new(BufWriter::new(file));
            let options = SimpleFileOptions::default().compression_level(Some(1));
            archive.start_file(RECORD, options)?;
            archive.write_all(&serde_json::to_vec_pretty(self)?)?;
            for (member, bytes) in members.iter().zip(self.inputs.iter().chain(&self.outputs)) {
                if let Some(name) = &member.name {
                    archive.start_file(name, options)?;
                    archive.write_all(bytes)?;
                }
            }
            for (&output, unwritten) in &self.launch.unwritten {
                let (name, size) = bitmap_of(&self.launch, output).map_err(io::Error::other)?;
                archive.start_file(name, options)?;
                archive.write_all(&unwritten.bytes.to_bitmap(size))?;
            }
            archive.finish()?.flush()
        })
    }

    /// The error is a clause that says what is wrong with the file.
    pub fn read(file: &[u8]) -> Result<Capture, String> {
        let damaged = |cause: &dyn std::fmt::Display| format!("the capture is damaged: {cause}");
        let mut archive = ZipArchive::new(Cursor::new(file)).map_err(|cause| damaged(&cause))?;
        if archive.index_for_name(RECORD).is_none() {
            return Err(format!("it is not a capture, since it has no `{RECORD}`"));
        }
        // Reading to the end compares the checksum.
        let mut extract = |name: &str, limit: u64| {
            let mut bytes = Vec::new();
            let mut read = || archive.by_name(name)?.take(limit + 1).read_to_end(&mut bytes);
            match read() {
                Ok(length) if length as u64 <= limit => Ok(bytes),
                Ok(_) => Err(damaged(&format_args!("`{name}` has more than {limit} bytes"))),
                Err(cause) => Err(damaged(&format_args!("`{name}`: {cause}"))),
            }
        };
        let record = extract(RECORD, MAX_RECORD_BYTES)?;
        let in_record = |cause: serde_json::Error| damaged(&format_args!("`{RECORD}`: {cause}"));

        #[derive(serde::Deserialize)]
        struct Header {
            version: u64,
        }
        let Header { version } = serde_json::from_slice(&record).map_err(in_record)?;
        if version != u64::from(Capture::VERSION) {
            return Err(format!(
                "the capture has format version {version}, but this tilesim reads version {}; a newer tilesim may open it",
                Capture::VERSION
            ));
        }
        let mut capture: Capture = serde_json::from_slice(&record).map_err(in_record)?;
        for Member { is_input, name, bytes } in members(&capture.launch)? {
            let contents = name.as_ref().map(|name| extract(name, bytes)).transpose()?;
            if let Some((name, contents)) = name.zip(contents.as_ref())
                && contents.len() as u64 != bytes
            {
                return Err(damaged(&format_args!(
                    "`{name}` has {} of its {bytes} bytes",
                    contents.len()
                )));
            }
            let buffers = if is_input { &mut capture.inputs } else { &mut capture.outputs };
            buffers.push(contents.unwrap_or_default());
        }
        for (output, mut unwritten) in std::mem::take(&mut capture.launch.unwritten) {
            let (name, size) = bitmap_of(&capture.launch, output).map_err(|it| damaged(&it))?;
            unwritten.bytes = ByteSet::from_bitmap(&extract(&name, size.div_ceil(8) as u64)?, size);
            capture.launch.unwritten.insert(output, unwritten);
        }
        Ok(capture)
    }
}
