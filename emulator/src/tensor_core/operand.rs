//! One instruction's share of A or B, laid out for the vector paths.

use std::sync::OnceLock;

use fearless_simd::{Level, dispatch, f32x16, i16x32, i32x16, prelude::*, u32x16};
use tilesim_isa::mma::{DEPTH_BYTES, Element};
use tilesim_isa::number::{Float, low_mask};

use super::format::{Format, SPECIAL};
use super::moderate;
use super::reference::{ABSENT, Line};

/// The lines of a panel: the rows of A or columns of B that share a vector.
pub(super) const LANES: usize = 16;

const WORDS: usize = DEPTH_BYTES / 4;

/// One value for each line of a panel.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
pub(super) struct Lanes<T>(pub [T; LANES]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    A,
    B,
}

/// 32 bytes of K from some rows of A or columns of B. Decoding again reuses the allocations.
#[derive(Clone, Debug)]
pub struct Operand {
    pub(super) side: Side,
    pub(super) element: Element,
    pub(super) packed: bool,
    negate: bool,
    pub(super) count: usize,
    pub(super) depth: usize,
    /// The bytes as they came, by panel and then by 32-bit word. Lines past `count` are zero.
    pub(super) words: Vec<[Lanes<i32>; WORDS]>,
    /// By panel and then by k.
    pub(super) values: Vec<Lanes<f32>>,
    /// Whether `moderate` can take it.
    pub(super) is_moderate: bool,
    /// By panel and then by k, for `moderate`.
    pub(super) exponent_bytes: Vec<Lanes<i32>>,
    /// By panel and then by pair of k, one in each 16-bit half, for `float`.
    exponents: OnceLock<Vec<Lanes<i32>>>,
}

impl Default for Operand {
    fn default() -> Self {
        Operand {
            side: Side::A,
            element: Element::U8,
            packed: false,
            negate: false,
            count: 0,
            depth: DEPTH_BYTES,
            words: Vec::new(),
            values: Vec::new(),
            is_moderate: false,
            exponent_bytes: Vec::new(),
            exponents: OnceLock::new(),
        }
    }
}

impl Operand {
    /// Reads a K-major operand: a line for each row of A or column of B. An fp6 or fp4 element is
    /// the low bits of a byte.
    pub fn decode(&mut self, side: Side, element: Element, negate: bool, lines: &[[u8; 32]]) {
        self.reset(side, element, false, negate, lines.len());
        self.fill_from_lines(lines);
        self.unpack(Level::new());
    }

    /// Reads the K-major e2m1 of `kind::mxf4` and `kind::mxf4nvf4`: two to a byte, low half first.
    pub fn decode_packed(&mut self, side: Side, negate: bool, lines: &[[u8; 32]]) {
        self.reset(side, Element::Float(Float::E2m1), true, negate, lines.len());
        self.fill_from_lines(lines);
        self.unpack(Level::new());
    }

    /// Reads an MN-major operand: for each k, a run of `count` elements.
    ///
    /// # Panics
    ///
    /// If there are fewer than `32 * count` bytes.
    pub fn decode_transposed(
        &mut self,
        side: Side,
        element: Element,
        negate: bool,
        count: usize,
        bytes: &[u8],
    ) {
        self.reset(side, element, false, negate, count);
        dispatch!(Level::new(), _simd => match element.bytes() {
            1 => self.fill_from_runs::<1>(bytes),
            2 => self.fill_from_runs::<2>(bytes),
            _ => self.fill_from_runs::<4>(bytes),
        });
        self.unpack(Level::new());
    }

    /// How many rows of A or columns of B it has.
    pub fn lines(&self) -> usize {
        self.count
    }

    pub fn is_finite(&self, line: usize) -> bool {
        let format = match self.element {
            Element::Float(format) => format,
            Element::Tf32 => Float::F32,
            Element::S8 | Element::U8 => return true,
        };
        let width = 8 * self.element.bytes();
        self.words[line / LANES].iter().all(|words| {
            let word = u64::from(words.0[line % LANES] as u32);
            let mut fields =
                (0..32).step_by(width).map(|at| (word >> at) & low_mask(format.bits()));
            fields.all(|bits| format.decode(bits).is_finite())
        })
    }

    fn reset(&mut self, side: Side, element: Element, packed: bool, negate: bool, count: usize) {
        (self.side, self.element, self.packed, self.negate) = (side, element, packed, negate);
        (self.count, self.depth) = (count, element.depth() << u32::from(packed));
        let panels = count.div_ceil(LANES);
        self.words.resize(panels, Default::default());
        self.values.resize(panels * self.depth, Lanes::default());
        self.exponent_bytes.resize(panels * self.depth, Lanes::default());
    }

    fn fill_from_lines(&mut self, lines: &[[u8; DEPTH_BYTES]]) {
        let (whole, rest) = lines.as_chunks::<LANES>();
        let mut padded = [[0; DEPTH_BYTES]; LANES];
        padded[..rest.len()].copy_from_slice(rest);
        dispatch!(Level::new(), simd => {
            for (words, lines) in self.words.iter_mut().zip(whole.iter().chain([&padded])) {
                transpose(simd, lines, words);
            }
        });
    }

    #[inline(always)]
    fn fill_from_runs<const WIDTH: usize>(&mut self, bytes: &[u8]) {
        let (elements, _) = bytes[..self.count * DEPTH_BYTES].as_chunks::<WIDTH>();
        let per_word = 4 / WIDTH;
        for (panel, words) in self.words.iter_mut().enumerate() {
            let lines = LANES.min(self.count - panel * LANES);
            for (index, word) in words.iter_mut().enumerate() {
                let mut joined = [0; LANES];
                for part in 0..per_word {
                    let run = &elements[(index * per_word + part) * self.count + panel * LANES..];
                    let run = padded(&run[..lines], [0; WIDTH]);
                    for lane in 0..LANES {
                        let mut bytes = [0; 4];
                        bytes[..WIDTH].copy_from_slice(&run[lane]);
                        joined[lane] |= i32::from_le_bytes(bytes) << (8 * WIDTH * part);
                    }
                }
                word.0 = joined;
            }
        }
    }

    /// Derives the values and exponents from the words.
    pub(super) fn unpack(&mut self, level: Level) {
        self.exponents.take();
        // The commonest formats are named so that their fields become constants.
        dispatch!(level, simd => match self.element {
            Element::Float(Float::F16) => self.unpack_floats(simd, Format::of(Float::F16), 2),
            Element::Float(Float::Bf16) => self.unpack_floats(simd, Format::of(Float::Bf16), 2),
            Element::Float(format) => self.unpack_floats(simd, Format::of(format), self.depth / WORDS),
            Element::Tf32 => self.unpack_floats(simd, Format::TF32, 1),
            Element::S8 | Element::U8 => self.unpack_integers(simd),
        });
    }

    #[inline(always)]
    fn unpack_floats<S: Simd>(&mut self, simd: S, format: Format, per_word: usize) {
        let sign = if self.negate { i32::MIN } else { 0 };
        let (lowest, highest) = moderate::EXPONENTS.into_inner();
        let mut largest = i32x16::splat(simd, 0);
        // Counted from just above that of a zero, which so wraps round to the top.
        let mut least = u32x16::splat(simd, u32::MAX);
        let unpacked = self
            .values
            .chunks_exact_mut(per_word)
            .zip(self.exponent_bytes.chunks_exact_mut(per_word));
        for (word, (values, bytes)) in self.words.as_flattened().iter().zip(unpacked) {
            let word = i32x16::load_array_ref(simd, &word.0);
            for part in 0..per_word {
                let (value, exponent) = format.unpack(word >> (part * (32 / per_word)) as u32);
                (value.bitcast::<i32x16<S>>() ^ sign)
                    .bitcast::<f32x16<S>>()
                    .store_array(&mut values[part].0);
                moderate::exponent_bytes(self.side, exponent, &mut bytes[part]);
                largest = largest.max(exponent);
                if format.least_exponent() < lowest {
                    least = least.min((exponent - (ABSENT + 1)).bitcast::<u32x16<S>>());
                }
            }
        }
        self.is_moderate = !largest.simd_gt(highest).any_true()
            && !least.simd_lt((lowest - (ABSENT + 1)) as u32).any_true();
    }

    /// Few operands need these, so they are found on demand.
    pub(super) fn exponents(&self, level: Level) -> &[Lanes<i32>] {
        self.exponents.get_or_init(|| {
            let mut pairs = vec![Lanes::default(); self.values.len() / 2];
            dispatch!(level, simd => self.find_exponents(simd, &mut pairs));
            pairs
        })
    }

    #[inline(always)]
    fn find_exponents<S: Simd>(&self, simd: S, pairs: &mut [Lanes<i32>]) {
        let format =
            if let Element::Float(it) = self.element { Format::of(it) } else { Format::TF32 };
        let element_bits = 8 * DEPTH_BYTES / self.depth;
        for (index, pair) in pairs.iter_mut().enumerate() {
            let mut both = i32x16::splat(simd, 0);
            for half in 0..2 {
                let bit = (2 * index + half) * element_bits;
                let word = i32x16::load_array_ref(simd, &self.words.as_flattened()[bit / 32].0);
                both = (both << 16) | (format.unpack(word >> (bit % 32) as u32).1 & 0xffff);
            }
            both.store_array(&mut pair.0);
        }
    }

    #[inline(always)]
    fn unpack_integers<S: Simd>(&mut self, simd: S) {
        let mask = if self.element == Element::U8 { 0xff } else { -1 };
        let sign = if self.negate { -1.0 } else { 1.0 };
        for (word, values) in
            self.words.as_flattened().iter().zip(self.values.as_chunks_mut::<4>().0)
        {
            let word = i32x16::load_array_ref(simd, &word.0);
            for (values, above) in values.iter_mut().zip([24, 16, 8, 0]) {
                let value: f32x16<S> = (((word << above) >> 24) & mask).to_float();
                (value * sign).store_array(&mut values.0);
            }
        }
    }

    /// A copy whose values and exponents include the first ue8m0 scale of each line.
    pub(super) fn times_e8m0(&self, level: Level, scales: &[[u8; 4]]) -> Operand {
        let mut exponents = self.exponents(level).to_vec();
        let mut scaled = Operand {
            words: self.words.clone(),
            values: self.values.clone(),
            is_moderate: false,
            exponent_bytes: Vec::new(),
            exponents: OnceLock::new(),
            ..*self
        };
        dispatch!(level, simd => {
            for (panel, scales) in scales[..self.count].chunks(LANES).enumerate() {
                let scales = padded(scales, [0; 4]).map(i32::from_le_bytes);
                scaled.scale_panel(panel, i32x16::load_array(simd, scales) & 0xff, &mut exponents);
            }
        });
        Operand { exponents: exponents.into(), ..scaled }
    }

    #[inline(always)]
    fn scale_panel<S: Simd>(
        &mut self,
        panel: usize,
        scales: i32x16<S>,
        exponents: &mut [Lanes<i32>],
    ) {
        /// Within this power of two either way, every scaled fp8 value is a normal f32.
        const REACH: i16 = 100;
        let simd = scales.simd;
        let factor: f32x16<S> = (scales << 23).bitcast();
        for values in &mut self.values[panel * self.depth..][..self.depth] {
            (f32x16::load_array_ref(simd, &values.0) * factor).store_array(&mut values.0);
        }
        let shift = (scales | (scales << 16)).bitcast::<i16x32<S>>() - 127;
        let (is_nan, is_far) = (shift.simd_eq(128), shift.abs().simd_gt(REACH));
        for exponents in &mut exponents[panel * self.depth / 2..][..self.depth / 2] {
            let old: i16x32<S> = i32x16::load_array_ref(simd, &exponents.0).bitcast();
            let is_special = is_nan | (is_far & old.simd_ne(ABSENT as i16));
            let new = is_special.select(i16x32::splat(simd, SPECIAL as i16), old + shift);
            new.bitcast::<i32x16<S>>().store_array(&mut exponents.0);
        }
    }

    /// The caller repeats the operand's `depth` as a constant, so that its loops have fixed bounds.
    #[inline(always)]
    pub(super) fn values(&self, panel: usize, depth: usize) -> &[Lanes<f32>] {
        &self.values[panel * depth..][..depth]
    }

    pub(super) fn line(&self, index: usize) -> Line {
        let mut bytes = [0; DEPTH_BYTES];
        for (bytes, word) in bytes.as_chunks_mut().0.iter_mut().zip(&self.words[index / LANES]) {
            *bytes = word.0[index % LANES].to_le_bytes();
        }
        Line { element: self.element, negate: self.negate, packed: self.packed, bytes }
    }
}

/// Up to a panel's worth of `items`, filled up with `padding`.
#[inline(always)]
fn padded<T: Copy>(items: &[T], padding: T) -> [T; LANES] {
    if let Some(whole) = items.first_chunk() {
        return *whole;
    }
    let mut lanes = [padding; LANES];
    lanes[..items.len()].copy_from_slice(items);
    lanes
}

/// Gathers word `w` of every line in `words[w]`.
#[inline(always)]
fn transpose<S: Simd>(
    simd: S,
    lines: &[[u8; DEPTH_BYTES]; LANES],
    words: &mut [Lanes<i32>; WORDS],
) {
    let mut vectors = [i32x16::splat(simd, 0); WORDS];
    for (vector, bytes) in vectors.iter_mut().zip(lines.as_flattened().as_chunks::<64>().0) {
        *vector = fearless_simd::u8x64::load_array_ref(simd, bytes).bitcast();
    }
    // Each round moves the lowest bit of a word's index to the top.
    for _ in 0..WORDS.ilog2() {
        let old = vectors;
        for pair in 0..WORDS / 2 {
            (vectors[pair], vectors[pair + WORDS / 2]) =
                old[2 * pair].deinterleave(old[2 * pair + 1]);
        }
    }
    for (word, vector) in words.iter_mut().zip(vectors) {
        vector.store_array(&mut word.0);
    }
}
