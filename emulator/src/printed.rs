//! What kernels print.

/// Like a chip's buffer, ours is finite, so that an endless loop cannot fill the host's memory.
const MAX_PRINTED_BYTES: usize = 16 << 20;
const OVERFLOW_NOTICE: &str = "\n[tilesim: the kernel printed more, which is dropped]\n";

pub(crate) fn append(printed: &mut String, text: &str) {
    if printed.len() <= MAX_PRINTED_BYTES {
        printed.push_str(text);
        if printed.len() > MAX_PRINTED_BYTES && !printed.ends_with(OVERFLOW_NOTICE) {
            printed.push_str(OVERFLOW_NOTICE);
        }
    }
}
