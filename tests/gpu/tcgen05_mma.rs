//! Single `tcgen05.mma`s whose operands CuTe's layouts place, so that tilesim only ever reads them.

use tilesim::{Error, Report};
use tilesim_isa::gpu::tcgen05::{InstructionDescriptor, Kind, Variant};
use tilesim_isa::mma::{Accumulator, Arithmetic, Element, Scaling, Unit};
use tilesim_isa::number::Float::{self, E2m1, E3m2, E4m3, F16, F32};

use crate::kernel::Ptx;
use crate::tcgen05_bench::{Block, LANE, Layout, SECOND, SharedLayout, figure, run_as};

/// Columns of tensor memory. D starts at 0.
const LHS: usize = 192;
const METADATA: usize = 200;
const SCALES: [usize; 2] = [204, 212];
const PAIRS: [u8; 7] = [0b0100, 0b1110, 0b1000, 0b1100, 0b1001, 0b1101, 0b0110];
/// The pixels in a row of the image that CuTe's zero-column masks are for.
const WIDTH: usize = 20;
/// The number of blocks, and M.
const FORMS: [(usize, usize); 4] = [(1, 64), (1, 128), (2, 128), (2, 256)];

#[derive(Clone, Copy, Debug)]
struct Mma {
    form: (usize, usize),
    /// `F32` stands for tf32.
    format: Float,
    scaling: Option<Scaling>,
    sparse: bool,
    lhs_in_tmem: bool,
    /// The layout of both operands in shared memory.
    shared: &'static str,
    /// For each block.
    disabled: [u128; 2],
    input_shift: i32,
    weight_stationary: bool,
    /// Three `.ws` MMAs with one A and CuTe's masks. Column `j` of B is pixel `j - 1`.
    convolves: bool,
    /// Which of eight consecutive steps of K = 96 it is. After 128 bytes, rows go on in another buffer.
    k96_step: Option<usize>,
}

const PLAIN: Mma = Mma {
    form: (1, 128),
    format: F16,
    scaling: None,
    sparse: false,
    lhs_in_tmem: false,
    shared: "smem.K.SW128.16",
    disabled: [0; 2],
    input_shift: 0,
    weight_stationary: false,
    convolves: false,
    k96_step: None,
};
const WS: Mma = Mma { weight_stationary: true, ..PLAIN };

/// The bit address of each element of a fragment, whose figures count in `unit` half bits.
fn fragment(
    name: &str,
    unit: usize,
    column: usize,
) -> (usize, impl Fn(usize, usize) -> usize + use<>) {
    let [lines, depth] = [0, 1].map(|index| Layout::parse(figure(name)[index]));
    (lines.size(), move |line, k| (lines.at(line) + depth.at(k)) * unit / 2 + 32 * column)
}

impl Mma {
    fn n(&self) -> usize {
        let is_narrow = self.weight_stationary || (self.k96_step.is_some() && self.form.0 == 1);
        if is_narrow { 128 } else { 192 }
    }

    /// The figure for D or A. By the manual, a sparse pair with M = 128 is two blocks with M = 64.
    fn layout(&self, matrix: &str) -> String {
        match self.form {
            (_, m) if self.weight_stationary && matrix == "d" => format!("dws.{m}"),
            _ if self.weight_stationary => "a.1.128".to_owned(),
            (2, 128) if self.sparse => format!("{matrix}.1.64"),
            (group, m) => format!("{matrix}.{group}.{m}"),
        }
    }

    fn scale_count(&self) -> usize {
        self.scaling.map_or(0, Scaling::scale_count) * if self.k96_step.is_some() { 3 } else { 2 }
            / 2
    }

    /// The byte of a row of shared memory at which the operands start.
    fn first_byte(&self) -> usize {
        48 * self.k96_step.unwrap_or(0) % 128
    }

    fn is_packed(&self) -> bool {
        self.scaling.is_some_and(Scaling::is_packed)
    }

    /// The bits that an element takes up, with its share of the padding.
    fn bits(&self) -> usize {
        if self.is_packed() { 4 } else { self.format.bits().max(8) as usize }
    }

    /// Where an instruction's scales start in their words, and which column has its metadata.
    fn selectors(&self) -> (usize, usize) {
        let count = self.scale_count();
        let scales = self.k96_step.map_or_else(|| (4 - count) % 4, |step| step * count % 4);
        (scales, usize::from(self.sparse && self.bits() > 8))
    }

    /// The bytes of a row or a column, by the manual's 9.7.16.10.4.
    fn pack(&self, values: &[f64], in_tmem: bool) -> Vec<u8> {
        let (own, slot) = (self.format.bits() as usize, self.bits());
        let (step, start) =
            if in_tmem { (slot, if own < slot { 6 - own } else { 0 }) } else { (own, 0) };
        let chunk = |values: &[f64]| {
            let code = |value: &f64| u128::from(self.format.encode(*value)) << start;
            values.iter().rfold(0, |all, value| (all << step) | code(value)).to_le_bytes()
        };
        values.chunks(128 / slot).flat_map(chunk).collect()
    }

    /// The memories before the instruction and after it.
    fn memories(&self) -> [Vec<Block>; 2] {
        let (group, m) = self.form;
        let (rows, n, mut rng) = (m / group, self.n(), fastrand::Rng::with_seed(1));
        let kept = if self.k96_step.is_some() { 96 } else { 256 / self.bits() };
        let (depth, shared) = (kept << u8::from(self.sparse), SharedLayout::named(self.shared));
        let mut matrix = |lines, count, choices: &[f64]| -> Vec<Vec<f64>> {
            (0..lines)
                .map(|_| (0..count).map(|_| choices[rng.usize(..choices.len())]).collect())
                .collect()
        };
        let small = [-3.0, -2.0, -1.0, 0.0, 1.0, 1.5, 4.0];
        let (mut a, mut b, c) = (
            matrix(m, kept, &small),
            matrix(n + 2 * usize::from(self.convolves), depth, &small),
            matrix(m, n, &small),
        );
        let scales = [m, n].map(|lines| matrix(lines, 6, &[0.5, 1.0, 2.0, 4.0]));
        let mut blocks = vec![Block::random(2 * SECOND, 256); group];
        let mut store = |lines: &[Vec<f64>], offset: usize| {
            for (index, values) in lines.iter().enumerate() {
                let (block, line) = (index * group / lines.len(), index % (lines.len() / group));
                for (at, byte) in (self.first_byte()..).zip(self.pack(values, false)) {
                    let buffer = offset + at / 128 * SECOND / 2;
                    blocks[block].shared[buffer + shared.at(line, at % 128)] = byte;
                }
            }
        };
        store(&b, SECOND);
        if self.lhs_in_tmem {
            let (lanes, at) = fragment(&self.layout("a"), 16, LHS);
            for (block, lane) in (0..group).flat_map(|block| (0..lanes).map(move |at| (block, at)))
            {
                for (k, byte) in
                    self.pack(&a[block * rows + lane % rows], true).into_iter().enumerate()
                {
                    *blocks[block].bytes(at(lane, k % 32) + k / 32 * 256) = [byte];
                }
            }
        } else {
            store(&a, 0);
        }
        if self.sparse {
            a = self.spread(&a, &mut blocks);
        }
        if let Some(scaling) = self.scaling {
            let (names, unit) = match self.k96_step {
                Some(_) => ([128, n.next_multiple_of(128)].map(|lines| format!("sf96.{lines}")), 1),
                None => (
                    [
                        format!("sfa.{rows}"),
                        format!("sfb.{}", if rows == 64 { "2x2" } else { "4x1" }),
                    ],
                    16,
                ),
            };
            let (count, first) = (self.scale_count(), self.selectors().0);
            for (side, matrix) in [&mut a, &mut b].into_iter().enumerate() {
                let (copies, at) = fragment(&names[side], 16, SCALES[side]);
                for (block, copy) in
                    (0..group).flat_map(|block| (0..copies).map(move |at| (block, at)))
                {
                    let line = [block * rows + copy % rows, copy % (copies / 4).max(n)][side];
                    let Some(own) = scales[side].get(line) else { continue };
                    for (index, &scale) in own[..count].iter().enumerate() {
                        let code = scaling.scale_format().encode(scale) as u8;
                        *blocks[block].bytes(at(copy, unit * (first + index))) = [code];
                    }
                }
                for (line, scales) in matrix.iter_mut().zip(&scales[side]) {
                    line.iter_mut().enumerate().for_each(|(k, x)| *x *= scales[k * count / depth]);
                }
            }
        }
        let (mut after, (_, at)) = (blocks.clone(), fragment(&self.layout("d"), 64, 0));
        for (row, column) in (0..m).flat_map(|row| (0..n).map(move |column| (row, column))) {
            let (block, address, old) = (row / rows, at(row % rows, column), c[row][column]);
            let is_inside = |tap: &usize| (1..=WIDTH).contains(&(column % WIDTH + tap));
            let taps = if self.convolves { (0..3).filter(is_inside).collect() } else { vec![0] };
            let terms = taps.iter().flat_map(|tap| a[row].iter().zip(&b[column + tap]));
            let product: f64 = terms.map(|(a, b)| a * b).sum();
            let is_kept = self.disabled[block] >> (address / LANE) & 1 != 0;
            let new = if is_kept { old } else { product + old / 2f64.powi(self.input_shift) };
            *blocks[block].bytes(address) = (old as f32).to_le_bytes();
            *after[block].bytes(address) = (new as f32).to_le_bytes();
        }
        [blocks, after]
    }

    /// Chooses and stores metadata, and returns the whole A that it stands for.
    fn spread(&self, a: &[Vec<f64>], blocks: &mut [Block]) -> Vec<Vec<f64>> {
        let (bits, mut rng) = (self.bits(), fastrand::Rng::with_seed(2));
        let (kept, unit) = match bits {
            32 => (1, 4),
            4 => (4, 1),
            _ => (2, 2),
        };
        let (rows, (_, d)) = (self.form.1 / self.form.0, fragment(&self.layout("d"), 64, 0));
        let name =
            if self.weight_stationary { format!("ews.{bits}.{rows}") } else { format!("e.{bits}") };
        let (_, at) = fragment(&name, unit, METADATA + self.selectors().1);
        // CuTe has no figure for half the lanes, where a row's metadata goes with its lane of D.
        let lines = |row: usize| match self.weight_stationary {
            true => Vec::from_iter((row..128).step_by(rows)),
            false => vec![d(row % rows, 0) / LANE],
        };
        let mut whole = vec![vec![0.0; 2 * a[0].len()]; a.len()];
        for (row, values) in a.iter().enumerate() {
            for (group, values) in values.chunks(kept).enumerate() {
                let (pair, first) =
                    (PAIRS[rng.usize(..if bits == 32 { 2 } else { 7 })], 2 * kept * group);
                for address in lines(row).into_iter().map(|line| at(line, first)) {
                    let [byte] = blocks[row / rows].bytes(address);
                    *byte = (*byte & !(0xf << (address % 8))) | (pair << (address % 8));
                }
                for (index, &value) in values.iter().enumerate() {
                    let place = usize::from(pair >> (2 * (2 * index / kept)) & 3);
                    whole[row][first + place * kept / 2 + index % kept.div_ceil(2)] = value;
                }
            }
        }
        whole
    }

    fn run(&self, blocks: &[Block], unwritten: Option<&[Block]>) -> Result<Vec<Block>, Error> {
        self.run_on(if self.k96_step.is_some() { "b300" } else { "b200" }, blocks, unwritten)
            .map(|it| it.0)
    }

    fn run_on(
        &self,
        target: &'static str,
        blocks: &[Block],
        unwritten: Option<&[Block]>,
    ) -> Result<(Vec<Block>, Report), Error> {
        let Mma { form: (group, m), scaling, sparse, weight_stationary, .. } = *self;
        let element = if self.format == F32 { Element::Tf32 } else { Element::Float(self.format) };
        let variant = Variant {
            kind: Kind::of(element, scaling),
            paired: group == 2,
            sparse,
            weight_stationary,
        };
        let (first_scale, selector) = self.selectors();
        let descriptor = InstructionDescriptor {
            arithmetic: Arithmetic {
                unit: Unit::Tcgen05,
                a: element,
                b: element,
                d: Accumulator::F32,
                saturate: false,
            },
            scaling,
            m: m as u32,
            n: self.n() as u32,
            negate: [false; 2],
            transpose: [self.shared.starts_with("smem.MN"); 2],
            first_scale: [first_scale as u32; 2],
            selector: selector as u32,
            is_k96: self.k96_step.is_some(),
            max_shift: if self.convolves { 8 } else { 0 },
        };
        let kind = match variant.kind {
            Kind::Mxf8f6f4 => "mxf8f6f4.block_scale".to_owned(),
            Kind::Mxf4Block32 => "mxf4.block_scale".to_owned(),
            Kind::Mxf4Block16 => "mxf4nvf4.block_scale.block16".to_owned(),
            kind => format!("{kind:?}").to_lowercase(),
        };
        let words =
            (0..4 * group).map(|at| ((self.disabled[at / 4] >> (at % 4 * 32)) as u32).to_string());
        let mask = format!("{{{}}}", Vec::from_iter(words).join(", "));
        let instruction = |collector: &str, last: &str| {
            format!(
                "@%p1 tcgen05.mma{}{}.cta_group::{group}.kind::{kind}{collector} [%r0], {}, %d1, {} {}, {} %p1{last};",
                if weight_stationary { ".ws" } else { "" },
                if sparse { ".sp" } else { "" },
                if self.lhs_in_tmem { "[%r10]" } else { "%d0" },
                if sparse { "[%r11]," } else { "" },
                descriptor.encode(variant).unwrap(),
                match scaling {
                    Some(_) => "[%r12], [%r13],".to_owned(),
                    None if weight_stationary => String::new(),
                    None => format!("{mask},"),
                },
            )
        };
        let mut text = format!(
            "add.u32 %r10, %r0, {LHS}; add.u32 %r11, %r0, {METADATA}; add.u32 %r12, %r0, {}; add.u32 %r13, %r0, {};",
            SCALES[0], SCALES[1],
        );
        // As CuTe does, it takes the start of the next buffer for the leading address.
        for operand in ["%d0", "%d1"].into_iter().filter(|_| self.k96_step.is_some()) {
            text += &format!(
                "and.b64 %d2, {operand}, 0x3fff; add.u64 %d2, %d2, {}; bfi.b64 {operand}, %d2, {operand}, 16, 14;
                add.u64 {operand}, {operand}, {};",
                SECOND / 2 / 16,
                (1 << 52) + self.first_byte() / 16
            );
        }
        if self.convolves {
            for (usage, mask) in
                ["fill", "use", "lastuse"].into_iter().zip(figure(&format!("convolution.{m}")))
            {
                text += &instruction(&format!(".collector::b2::{usage}"), &format!(", {mask}"));
            }
        } else {
            let shift = if self.input_shift > 0 {
                format!(", {}", self.input_shift)
            } else {
                String::new()
            };
            text += &instruction("", &shift);
        }
        let descriptor = SharedLayout::named(self.shared).descriptor;
        run_as(|kernel| Ptx { target, ..kernel }, blocks, unwritten, descriptor, &text)
    }

    fn check(&self) {
        let [before, expected] = self.memories();
        let after = self.run(&before, None).unwrap_or_else(|error| panic!("{self:?}: {error}"));
        assert!(after.iter().zip(&expected).all(|(a, b)| a.tensor == b.tensor), "{self:?}");
    }

    /// The first row and column of D that depend on the bits that `choose` makes unwritten.
    fn first_undefined(&self, choose: impl FnOnce(&mut Block, &mut Block)) -> Option<(i64, i64)> {
        let [mut before, _] = self.memories();
        let mut unwritten = before[0].zeroed();
        choose(&mut unwritten, &mut before[0]);
        match self.run(&before, Some(&[unwritten])).err()? {
            Error::Finding(finding) if finding.kind.to_string() == "uninitialized" => {
                finding.index.map(|index| (index[0] / 256, index[0] % 256))
            }
            other => panic!("{other}"),
        }
    }

    fn refusal(&self) -> String {
        self.run(&self.memories()[0], None).err().unwrap().to_string()
    }
}

#[test]
fn accumulators_and_a_in_tensor_memory_lie_where_cute_puts_them() {
    for form in FORMS {
        Mma { form, ..PLAIN }.check();
        Mma { form, lhs_in_tmem: true, ..PLAIN }.check();
    }
}

#[test]
fn narrow_elements_are_padded_in_shared_memory_and_have_a_byte_in_tensor_memory() {
    for format in [E3m2, E2m1] {
        Mma { format, ..PLAIN }.check();
        Mma { format, lhs_in_tmem: true, ..PLAIN }.check();
    }
}

#[test]
fn scales_lie_where_cute_puts_them() {
    for &form in &FORMS[1..] {
        Mma { form, format: E4m3, scaling: Some(Scaling::Mxf8f6f4), ..PLAIN }.check();
        Mma { form, format: E2m1, scaling: Some(Scaling::Mxf4Block32), ..PLAIN }.check();
        Mma { form, format: E2m1, scaling: Some(Scaling::Nvf4), lhs_in_tmem: true, ..PLAIN }
            .check();
    }
}

#[test]
fn sparsity_metadata_lies_where_cute_puts_it() {
    for form in [(1, 128), (2, 256)] {
        let sparse = Mma { form, sparse: true, ..PLAIN };
        [F32, F16, E4m3, E3m2].into_iter().for_each(|format| Mma { format, ..sparse }.check());
        Mma { format: E2m1, scaling: Some(Scaling::Nvf4), ..sparse }.check();
    }
}

#[test]
fn a_sparse_tf32_element_is_not_split() {
    let mma = Mma { format: F32, sparse: true, ..PLAIN };
    let [mut before, _] = mma.memories();
    *before[0].bytes(32 * (METADATA + 1)) = [0b0100_1001];
    assert!(mma.run(&before, None).err().unwrap().to_string().contains("metadata 0b1001"));
}

#[test]
fn the_metadata_of_zeros_is_not_looked_at() {
    let mma = Mma { format: F16, sparse: true, ..PLAIN };
    let [mut before, _] = mma.memories();
    *before[0].bytes(32 * (METADATA + 1)) = [0];
    assert!(mma.run(&before, None).err().unwrap().to_string().contains("metadata 0b0000"));
    before[0].shared[..SECOND].fill(0);
    assert!(mma.run(&before, None).is_ok());
}

#[test]
fn tf32_is_transposed_in_the_swizzle_with_wide_atoms_only() {
    let wide = Mma { format: F32, shared: "smem.MN.SW128_32B.32", ..PLAIN };
    FORMS.into_iter().for_each(|form| Mma { form, ..wide }.check());
    Mma { shared: "smem.MN.SW64.16", ..PLAIN }.check();
    assert!(Mma { format: F16, ..wide }.refusal().contains("only tf32"));
    assert!(Mma { shared: "smem.MN.SW64.16", ..wide }.refusal().contains("tf32 needs"));
}

#[test]
fn disabled_lanes_keep_their_values_and_the_others_scale_them() {
    let disabled = [0x8000_0001_0000_ff00_0f0f_0f0f_0000_0006, 0xffff_0000_0000_0001_0000_0030];
    for form in FORMS {
        Mma { form, disabled, input_shift: 3, ..PLAIN }.check();
    }
    Mma { input_shift: 1, ..PLAIN }.check();
    Mma { disabled, sparse: true, ..PLAIN }.check();
    assert!(Mma { input_shift: 16, ..PLAIN }.refusal().contains("from 0 to 15"));
}

#[test]
fn only_the_scales_that_an_mma_uses_must_be_written() {
    let mma = Mma { format: E4m3, scaling: Some(Scaling::Mxf8f6f4), ..PLAIN };
    let unwritten = |lane: usize, column: usize, word: u32| {
        mma.first_undefined(|mask, _| *mask.bytes(lane * LANE + 32 * column) = word.to_le_bytes())
    };
    assert_eq!(unwritten(37, SCALES[0] + 1, 0xff00_0000), Some((37, 0)));
    assert_eq!(unwritten(69, SCALES[1] + 2, 0xff00_0000), Some((64, 69)));
    // The scales of other instructions, and of columns beyond N.
    assert_eq!(unwritten(37, SCALES[0] + 1, 0x00ff_ffff), None);
    assert_eq!(unwritten(69, SCALES[1] + 6, u32::MAX), None);
}

#[test]
fn only_the_metadata_and_the_part_of_b_that_a_row_uses_must_be_written() {
    let mma = Mma { sparse: true, ..PLAIN };
    let metadata = |column: usize| {
        mma.first_undefined(|mask, _| *mask.bytes(19 * LANE + 32 * column + 16) = [0xff])
    };
    assert_eq!((metadata(METADATA + 1), metadata(METADATA)), (Some((27, 0)), None));
    // All rows take elements 0 and 1 of each four, but row 5 takes 0 and 2 of the first.
    let element_of_b = |k: usize| {
        mma.first_undefined(|mask, block| {
            (0..128).for_each(|lane| *block.bytes(lane * LANE + 32 * (METADATA + 1)) = [0x44; 4]);
            *block.bytes(5 * LANE + 32 * (METADATA + 1)) = [0x48];
            mask.shared[SECOND + SharedLayout::named(mma.shared).at(9, 2 * k)] = 0xff;
        })
    };
    assert_eq!([1, 2, 3].map(element_of_b), [Some((0, 9)), Some((5, 9)), None]);
}

#[test]
fn a_sparse_mma_with_64_rows_to_a_block_uses_half_the_lanes() {
    for form in [(1, 64), (2, 128)] {
        let sparse = Mma { form, sparse: true, ..PLAIN };
        sparse.check();
        Mma { format: E4m3, lhs_in_tmem: true, ..sparse }.check();
    }
}

#[test]
fn weight_stationary_accumulators_and_metadata_lie_where_cute_puts_them() {
    for (m, format) in [(32, F32), (32, E4m3), (64, F16), (64, E4m3), (128, F16)] {
        let lhs_in_tmem = format == E4m3;
        Mma { form: (1, m), format, lhs_in_tmem, ..WS }.check();
        Mma { form: (1, m), format, lhs_in_tmem, sparse: true, ..WS }.check();
    }
}

#[test]
fn cutes_zero_column_masks_make_a_padded_convolution() {
    for (m, shared) in [(32, "smem.MN.SW64.16"), (64, "smem.K.SW128.16"), (128, "smem.K.INTER.16")]
    {
        Mma { form: (1, m), shared, convolves: true, ..WS }.check();
    }
    Mma { form: (1, 32), sparse: true, convolves: true, ..WS }.check();
}

#[test]
fn a_column_of_b_that_is_always_masked_need_not_be_written() {
    let mma = Mma { form: (1, 64), convolves: true, ..WS };
    let column = |line| {
        mma.first_undefined(|mask, _| {
            mask.shared[SECOND + SharedLayout::named(mma.shared).at(line, 0)] = 0xff
        })
    };
    // Pixel 20 starts a row, so output 19 does not see it. Outputs from 64 on lie in the upper lanes.
    assert_eq!([0, 21, 70].map(column), [None, Some((0, 20)), Some((64, 4))]);
}

const K96: Mma =
    Mma { format: E2m1, scaling: Some(Scaling::Mxf4Block32), k96_step: Some(2), ..PLAIN };

#[test]
fn with_k_96_operands_and_scales_go_on_where_cute_says() {
    [0, 2, 5, 7].into_iter().for_each(|step| Mma { k96_step: Some(step), ..K96 }.check());
    let pair = Mma { form: (2, 256), scaling: Some(Scaling::Nvf4), ..K96 };
    pair.check();
    Mma { k96_step: Some(5), lhs_in_tmem: true, ..pair }.check();
}

#[test]
fn with_k_96_scales_in_the_second_word_must_be_written() {
    let unwritten = |word: u32| {
        K96.first_undefined(|mask, _| {
            *mask.bytes(37 * LANE + 32 * (SCALES[0] + 5)) = word.to_le_bytes()
        })
    };
    assert_eq!([0xff, 0xffff_ff00].map(unwritten), [Some((37, 0)), None]);
}

#[test]
fn k_96_is_a_stand_in_that_only_the_b300_has() {
    let stand_ins = |mma: Mma, target| {
        let outcome =
            mma.run_on(target, &mma.memories()[0], None).map_err(|error| error.to_string());
        outcome.map(|(_, report)| report.verdict.unwrap().stand_ins.len())
    };
    assert_eq!(stand_ins(K96, "b300"), Ok(1));
    assert_eq!(stand_ins(Mma { k96_step: None, ..K96 }, "b300"), Ok(0));
    assert!(stand_ins(K96, "b200").unwrap_err().contains("sm_103a"));
}
