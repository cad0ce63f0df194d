//! Changes whole words and lines, which gets past a parser far more often than changed bytes do.

use std::ops::Range;

use fastrand::Rng;

const EDGES: [i128; 12] =
    [0, 1, -1, 3, 31, 33, 255, 1 << 16, 1 << 31, 1 << 32, 1 << 62, 1 << 63];

/// Has the signature of a libFuzzer mutator.
pub fn mutate_text(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let random = &mut Rng::with_seed(seed.into());
    match edit(&data[..size], random).filter(|_| random.u8(..8) != 0) {
        Some((range, new)) if size - range.len() + new.len() <= max_size.min(data.len()) => {
            data.copy_within(range.end..size, range.start + new.len());
            data[range.start..][..new.len()].copy_from_slice(&new);
            size - range.len() + new.len()
        }
        _ => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
    }
}

fn edit(text: &[u8], random: &mut Rng) -> Option<(Range<usize>, Vec<u8>)> {
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_%".contains(&byte);
    let is_name = |byte: u8| is_word(byte) || b".:".contains(&byte);
    let is_line = |byte: u8| byte != b'\n';
    let swap = |belongs: &dyn Fn(u8) -> bool, random: &mut Rng| {
        let old = span(text, belongs, random)?;
        let alike = |new: &Range<usize>| text[new.start] == text[old.start];
        let others: Vec<_> = (0..24).filter_map(|_| span(text, belongs, random)).collect();
        let new = others.iter().find(|new| alike(new)).or(others.first())?.clone();
        Some((old, text[new].to_vec()))
    };
    match random.u8(..10) {
        0..4 => {
            let old = span(text, &|byte| byte.is_ascii_digit(), random)?;
            let value: u64 = std::str::from_utf8(&text[old.clone()]).ok()?.parse().ok()?;
            let (value, edge) = (i128::from(value), random.choice(EDGES)?);
            let new = random.choice([edge, edge - 1, value + 1, value - 1, 2 * value, value / 2])?;
            if random.u8(..3) != 0 {
                return Some((old, new.to_string().into()));
            }
            // A size must change in all types at once, or they no longer agree.
            let end = random.choice([text.len(), old.end + 400])?.min(text.len());
            let (from, rest) = (value.to_string(), &text[old.start..end]);
            let parts = rest.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
            let mut changed = Vec::new();
            for part in parts {
                let is_size = part == from.as_bytes() && changed.last() != Some(&b'%');
                changed.extend(if is_size { new.to_string().into() } else { part.to_vec() });
            }
            Some((old.start..end, changed))
        }
        4..7 => swap(&is_word, random),
        7 => swap(&is_name, random),
        8 => Some((span(text, &is_line, random)?, Vec::new())),
        _ => {
            let (at, line) = (span(text, &is_line, random)?.start, span(text, &is_line, random)?);
            Some((at..at, [&text[line], b"\n"].concat()))
        }
    }
}

/// A longest stretch of bytes that belong together, somewhere in the text.
fn span(text: &[u8], belongs: &dyn Fn(u8) -> bool, random: &mut Rng) -> Option<Range<usize>> {
    let from = random.usize(..=text.len());
    let at = from + text[from..].iter().position(|&byte| belongs(byte))?;
    let start = text[..at].iter().rposition(|&byte| !belongs(byte)).map_or(0, |at| at + 1);
    Some(start..at + text[at..].iter().take_while(|&&byte| belongs(byte)).count())
}
