//! Where a buffer's elements lie in shared memory's banks, and which accesses collide there.

use std::collections::BTreeSet;
use std::str::FromStr;

use tilesim_isa::gpu::{LANES, Swizzle};

use super::diagram::{Cell, Diagram};
use crate::Dtype;
use crate::config::async_copy::AsyncCopy;

const CHUNK: u64 = 16;
const BANKS: u64 = 32;
const BANK_BYTES: u64 = 4;
/// What shared memory serves in one pass.
const LINE: u64 = BANKS * BANK_BYTES;
/// Every swizzle repeats after so many lines.
const LINES: u64 = 8;

/// A buffer as rows that follow one another.
pub struct Rows {
    name: &'static str,
    dtype: Dtype,
    count: u64,
    pitch: u64,
    swizzle: Swizzle,
}

/// A warp's lanes in row-major order, each taking `bytes` after its neighbour's.
#[derive(Clone, Copy)]
pub struct Lanes {
    rows: u64,
    columns: u64,
    bytes: u64,
}

const USUAL: [(Lanes, &str); 4] = [
    (Lanes { rows: 1, columns: 32, bytes: 4 }, "along a row"),
    (Lanes { rows: 32, columns: 1, bytes: 4 }, "down a column"),
    (Lanes { rows: 8, columns: 4, bytes: 4 }, "an MMA fragment"),
    (Lanes { rows: 8, columns: 1, bytes: 16 }, "one matrix of ldmatrix"),
];

impl FromStr for Lanes {
    type Err = String;

    fn from_str(text: &str) -> Result<Lanes, String> {
        let numbers: Option<Vec<u8>> =
            text.split(['x', 'X']).map(|it| it.trim().parse().ok()).collect();
        let Some(&[rows, columns, bytes @ (1 | 2 | 4 | 8 | 16)]) = numbers.as_deref() else {
            return Err("it must be like 8x4x4, with 1, 2, 4, 8 or 16 bytes for each lane".into());
        };
        let [rows, columns, bytes] = [rows, columns, bytes].map(u64::from);
        match rows * columns {
            1..=32 => Ok(Lanes { rows, columns, bytes }),
            count => Err(format!("a warp has 1 to {LANES} lanes, not {count}")),
        }
    }
}

impl Rows {
    pub fn of_copy(copy: &AsyncCopy) -> Rows {
        let shape = copy.transformed_shape();
        let (&last, outer) = shape.split_last().unwrap_or((&1, &[]));
        Rows {
            name: "the copy's buffer",
            dtype: copy.dtype,
            count: outer.iter().product(),
            pitch: (last * u64::from(copy.dtype.bits())).div_ceil(8).max(1),
            swizzle: copy.swizzle.and_then(Swizzle::from_span).unwrap_or_default(),
        }
    }

    pub fn of_tile(name: &'static str, dtype: Dtype, span: u32) -> Rows {
        let swizzle = Swizzle::from_span(span.into()).unwrap_or_default();
        Rows { name, dtype, count: LINES * LINE / u64::from(span), pitch: span.into(), swizzle }
    }

    /// With the usual accesses that fit, unless some are given.
    pub fn draw(&self, accesses: &[Lanes]) -> Result<Diagram, String> {
        let Rows { name, dtype, pitch, swizzle, .. } = *self;
        let banks = |chunk| format!("{}-{}", chunk * 4, chunk * 4 + 3).into();
        let heading =
            std::iter::once("banks".to_owned().into()).chain((0..LINE / CHUNK).map(banks));
        let mut rows = vec![heading.collect()];
        for line in (0..LINES * LINE).step_by(LINE as usize).filter(|&it| it < self.count * pitch) {
            let chunks = (line..line + LINE).step_by(CHUNK as usize).map(|at| self.chunk_at(at));
            rows.push(std::iter::once(format!("byte {line}").into()).chain(chunks).collect());
        }
        let mut notes = vec![
            "Each cell is 16 bytes, named by the row and column of its first element.".to_owned(),
            "Passes that a warp needs, by ROWSxCOLUMNSxBYTES of its lanes:".to_owned(),
        ];
        if let Some(Lanes { columns, bytes, .. }) = accesses.iter().find(|it| !self.holds(it)) {
            return Err(format!(
                "{columns} lanes of {bytes} bytes do not fit the {pitch}-byte rows of {name}"
            ));
        }
        let usual = USUAL.iter().filter(|it| accesses.is_empty() && self.holds(&it.0));
        let usual = usual.map(|(lanes, what)| (lanes, format!(" ({what})")));
        for (lanes, what) in usual.chain(accesses.iter().map(|lanes| (lanes, String::new()))) {
            let ([passes, least], [plain, _]) =
                (lanes.passes(pitch, swizzle), lanes.passes(pitch, Swizzle::None));
            let Lanes { rows, columns, bytes } = lanes;
            let verdict = if passes == least {
                "no conflict".to_owned()
            } else {
                format!("bank conflicts; the least is {least}")
            };
            let unswizzled = if swizzle == Swizzle::None {
                String::new()
            } else {
                format!("; {plain} without the swizzle")
            };
            notes
                .push(format!("  {rows}x{columns}x{bytes}{what}: {passes}, {verdict}{unswizzled}"));
        }
        let how = match swizzle {
            Swizzle::None => "no swizzle".to_owned(),
            _ => format!("swizzle {}", swizzle.span()),
        };
        Ok(Diagram {
            title: format!("Shared memory of {name}: {dtype}, rows of {pitch} bytes, {how}"),
            rows,
            notes,
        })
    }

    fn holds(&self, lanes: &Lanes) -> bool {
        lanes.columns * lanes.bytes <= self.pitch
    }

    /// A swizzle is its own inverse.
    fn chunk_at(&self, address: u64) -> Cell {
        let byte = u64::from(self.swizzle.apply(address as u32, 0));
        let (row, within) = (byte / self.pitch, byte % self.pitch);
        let text = format!("{row},{}", 8 * within / u64::from(self.dtype.bits()));
        if row < self.count { Cell { text, colour: Some(within / CHUNK) } } else { Cell::default() }
    }
}

impl Lanes {
    /// How many it needs, and how many it would without conflicts. Wide lanes go in groups that
    /// fill one line, and lanes that want one word share it (CUDA C++ Programming Guide, "Shared Memory").
    fn passes(self, pitch: u64, swizzle: Swizzle) -> [usize; 2] {
        let lanes: Vec<u64> = (0..self.rows * self.columns)
            .map(|lane| lane / self.columns * pitch + lane % self.columns * self.bytes)
            .collect();
        let groups = lanes.chunks((LINE / self.bytes.max(BANK_BYTES)) as usize);
        let passes = groups.clone().map(|group| {
            let bytes = group.iter().flat_map(|&start| start..start + self.bytes);
            let words: BTreeSet<u64> =
                bytes.map(|at| u64::from(swizzle.apply(at as u32, 0)) / BANK_BYTES).collect();
            let in_bank = |bank| words.iter().filter(|&word| word % BANKS == bank).count();
            (0..BANKS).map(in_bank).max().unwrap_or_default()
        });
        [passes.sum(), groups.count()]
    }
}
