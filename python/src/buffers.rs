//! Borrows Python's buffers as slices, without copying them.

use std::borrow::Cow;
use std::slice;

use pyo3::buffer::PyBuffer;
use tilesim::Buffers;

/// Calls `work` with the buffers' bytes. Nobody else may use the outputs, or write to the
/// inputs, until it returns: XLA promises that of a custom call's operands.
#[expect(unsafe_code, reason = "the buffer protocol hands out raw pointers")]
pub fn lend<T>(
    inputs: &[PyBuffer<u8>],
    outputs: &[PyBuffer<u8>],
    work: impl FnOnce(Buffers) -> T,
) -> Result<T, &'static str> {
    if !inputs.iter().chain(outputs).all(|buffer| buffer.is_c_contiguous()) {
        return Err("every buffer must be contiguous");
    }
    for (index, output) in outputs.iter().enumerate() {
        if output.readonly() || outputs[..index].iter().any(|other| overlap(output, other)) {
            return Err("outputs must be writable and must not overlap");
        }
    }
    let inputs: Vec<Cow<[u8]>> = inputs
        .iter()
        .map(|input| {
            // SAFETY: the `PyBuffer` keeps these contiguous bytes alive, and no mutable slice
            // exists yet. The borrow outlives this closure only if no output overlaps it.
            let bytes = unsafe { slice::from_raw_parts(start(input), input.len_bytes()) };
            // An array that is passed twice, and aliased once, may share the output's memory.
            let is_overwritten = outputs.iter().any(|output| overlap(input, output));
            if is_overwritten { Cow::Owned(bytes.to_vec()) } else { Cow::Borrowed(bytes) }
        })
        .collect();
    let outputs = outputs.iter().map(|output| {
        // SAFETY: the bytes are alive, contiguous and writable, and overlap no other slice.
        unsafe { slice::from_raw_parts_mut(start(output), output.len_bytes()) }
    });
    let inputs = inputs.iter().map(AsRef::as_ref).collect();
    Ok(work(Buffers { inputs, outputs: outputs.collect() }))
}

/// Never null, which the pointer of an empty buffer may be.
fn start(buffer: &PyBuffer<u8>) -> *mut u8 {
    if buffer.len_bytes() == 0 { std::ptr::dangling_mut() } else { buffer.buf_ptr().cast() }
}

fn overlap(a: &PyBuffer<u8>, b: &PyBuffer<u8>) -> bool {
    let (a_start, b_start) = (start(a).addr(), start(b).addr());
    a_start.max(b_start) < (a_start + a.len_bytes()).min(b_start + b.len_bytes())
}
