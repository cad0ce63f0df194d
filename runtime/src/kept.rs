//! What a launch started from, which is enough to make a capture of it later.

use std::sync::Arc;

use tilesim_emulator::has_room;
use tilesim_frontend::Launch;

use crate::error::Error;
use crate::fills::Fill;
use crate::inspect::{Capture, Settings};
use crate::module::Ended;

/// A larger allocation is kept only where the launch has touched it, unless all is asked for.
const WHOLE_BYTES: usize = 1 << 20;

/// A buffer's size, and the offset and the bytes of some parts of it, in order.
pub(crate) struct Contents(usize, Vec<(usize, Vec<u8>)>);

pub struct Kept {
    pub(crate) launch: Arc<Launch>,
    /// The module's text, if the launch leaves it out.
    pub(crate) text: Option<Arc<str>>,
    pub(crate) settings: Settings,
    pub(crate) device: Option<usize>,
    pub(crate) fills: Vec<Fill>,
    /// The inputs and the outputs.
    pub(crate) buffers: [Vec<Contents>; 2],
}

impl Kept {
    /// `read` gives a source file's text. What was not kept of a buffer is zero.
    pub fn capture(&self, read: impl FnMut(&str) -> Option<String>) -> Result<Capture, Error> {
        let total = self.buffers.iter().flatten().map(|contents| contents.0 as u64).sum();
        if !has_room(total) {
            return Err(Error::Invalid(format!(
                "there is no memory for a capture of {total} bytes"
            )));
        }
        let mut launch = Launch::clone(&self.launch);
        launch.module.extend(self.text.as_deref());
        let whole = |Contents(size, parts): &Contents| {
            let mut bytes = vec![0; *size];
            parts.iter().for_each(|(at, part)| bytes[*at..][..part.len()].copy_from_slice(part));
            bytes
        };
        let buffers = self.buffers.each_ref().map(|all| all.iter().map(whole).collect());
        let mut capture = Capture::new(launch, self.settings.clone(), self.device, buffers, read);
        capture.fills.clone_from(&self.fills);
        Ok(capture)
    }
}

pub(crate) fn copied(buffers: [Vec<&[u8]>; 2]) -> [Vec<Contents>; 2] {
    let copy = |bytes: &[u8]| Contents(bytes.len(), vec![(0, bytes.to_vec())]);
    buffers.map(|all| all.into_iter().map(copy).collect())
}

/// The parts of each buffer that a capture needs.
pub(crate) fn needed(ended: &Ended, is_all: bool) -> Vec<Vec<std::ops::Range<usize>>> {
    let parts = |buffer: usize| match ended.buffers[buffer].bytes().len() {
        size if is_all || size <= WHOLE_BYTES => std::iter::once(0..size).collect(),
        _ => ended.journal.touched(buffer).collect(),
    };
    (0..ended.buffers.len()).map(parts).collect()
}

/// Those parts, as they were before the launch.
pub(crate) fn rewound(ended: &Ended, needed: Vec<Vec<std::ops::Range<usize>>>) -> Vec<Contents> {
    let copies = needed.into_iter().zip(ended.buffers).map(|(parts, buffer)| {
        let parts = parts.into_iter().map(|part| (part.start, buffer.bytes()[part].to_vec()));
        Contents(buffer.bytes().len(), parts.collect())
    });
    let mut copies: Vec<Contents> = copies.collect();
    for (buffer, offset, old) in ended.journal.changes() {
        let parts = &mut copies[buffer].1;
        let place = parts.partition_point(|part| part.0 <= offset) - 1;
        let (start, bytes) = &mut parts[place];
        bytes[offset - *start..][..old.len()].copy_from_slice(old);
    }
    copies
}
