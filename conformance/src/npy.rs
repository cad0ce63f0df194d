//! Reads the header of a `.npy` file, within limits that `npyz` does not have.

use std::io::{self, Read};

const MAX_HEADER_BYTES: u32 = 1 << 14;
/// Its parser takes time that is exponential in this. A plain array's header has a depth of 2.
const MAX_DEPTH: usize = 4;

/// The bytes before the elements, which `npyz` can safely parse.
pub fn npy_header(file: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut header = vec![0; 10];
    file.read_exact(&mut header)?;
    // From version 2 on, the length has four bytes.
    let mut length = [header[8], header[9], 0, 0];
    if header[6] >= 2 {
        file.read_exact(&mut length[2..])?;
        header.extend(&length[2..]);
    }
    let (length, start) = (u32::from_le_bytes(length), header.len());
    if length > MAX_HEADER_BYTES {
        return Err(io::Error::other(format!("it has more than {MAX_HEADER_BYTES} bytes")));
    }
    file.take(length.into()).read_to_end(&mut header)?;
    // A closing bracket may be inside a string, so it proves nothing.
    if header[start..].iter().filter(|byte| b"([{".contains(byte)).count() > MAX_DEPTH {
        return Err(io::Error::other("it is nested too deeply for an array of numbers"));
    }
    // It multiplies the sizes without a check.
    let words = header[start..].split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_');
    let mut sizes = words.filter(|word| word.first().is_some_and(u8::is_ascii_digit));
    let multiply =
        |all: u64, size| all.checked_mul(str::from_utf8(size).ok()?.parse::<u64>().ok()?.max(1));
    if sizes.try_fold(1, multiply).is_none() {
        return Err(io::Error::other("its sizes must be decimal, and multiply to less than 2^64"));
    }
    Ok(header)
}
