//! `mma.sync` and `mma.sp` (9.7.14.5.14 and 9.7.14.6.3).

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::alu::{IntOp, Number};
use tilesim_isa::gpu::mma_sync::{MmaSync, Product, Scales};
use tilesim_isa::gpu::sparsity::Sparsity;
use tilesim_isa::mma::{Accumulator, Arithmetic, Element, Scaling, Unit, WarpCore};
use tilesim_isa::number::{Float, Rounding};

use super::convert::ROUNDINGS;
use super::operands::vector_of;
use super::wgmma::{ACCUMULATORS, ELEMENTS};
use super::{Lowered, Lowering, Modifiers, PtxType, Scalar, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

const NIBBLES: &[(&str, Element)] = &[("s4", Element::S8), ("u4", Element::U8)];

/// M, N and K.
pub(super) fn shape(m: &mut Modifiers) -> Lowered<[usize; 3]> {
    let shape = m.take_with(|part| {
        let (rows, rest) = part.strip_prefix('m')?.split_once('n')?;
        let (columns, depth) = rest.split_once('k')?;
        let size = |text: &str| text.parse::<u16>().ok().map(usize::from);
        Some([size(rows)?, size(columns)?, size(depth)?])
    });
    shape.map_or_else(unknown_form, Ok)
}

impl Lowering<'_, '_> {
    pub(super) fn mma_sync(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "aligned"]);
        let is_ordered = m.choose(&[("sp", false), ("sp::ordered_metadata", true)]);
        let by_rows = [(); 2].map(|()| m.choose(&[("row", true), ("col", false)]));
        let (shape @ [rows, columns, depth], is_sparse) = (shape(m)?, is_ordered.is_some());
        if let ([8, 8, 4], [Some(a), Some(b)]) = (shape, by_rows)
            && m.has("f16")
            && !is_sparse
        {
            return self.quad_pair_mma(m, [a, !b], operands);
        }
        let product = self.product(m)?;
        let bits = product.element_bits().max(32);
        // The registers that a row of A takes, in each of four lanes.
        let kept_bits = (depth * product.element_bits()) >> u8::from(is_sparse);
        let words = kept_bits / (4 * bits);
        let fits = match (product, rows) {
            (Product::Bits { .. } | Product::Doubles(_), _) if is_sparse => false,
            (_, 8) => words == 1 && !is_sparse,
            (Product::Doubles(_), 16) => matches!(words, 1 | 2 | 4),
            (Product::Scaled(..), 16) => words == 2,
            (_, 16) => matches!(words, 1 | 2),
            _ => false,
        };
        if !fits || columns != 8 || kept_bits != 4 * bits * words {
            return invalid("the tensor core lacks this shape");
        }
        if by_rows != [Some(true), Some(false)] {
            return invalid("A must be row-major, and B column-major");
        }
        if let Product::Step(step) = product
            && step.is_expanded()
            && words == 1
        {
            self.builder.mark_stand_in("mma.m16n8k16 in fp8");
        }

        let (matrices, rest) = operands.split_at(operands.len().min(4));
        let [d, a, b, c] = operands_of(matrices)?;
        let sums = (rows / 4) >> u8::from(has_f16_sums(product));
        let a = self.read_fragment(a, words * rows / 8, bits as u32)?;
        let b = self.read_fragment(b, words << u8::from(is_sparse), bits as u32)?;
        let c = self.read_fragment(c, sums, bits as u32)?;
        let (metadata, rest) = rest.split_at(rest.len().min(2 * usize::from(is_sparse)));
        let sparsity = is_ordered
            .map(|is_ordered| self.sparsity(product, 16 * words, is_ordered, metadata))
            .transpose()?;
        let scales = match (product, rest) {
            (Product::Scaled(..), [a, of_a, b, of_b]) => {
                Some([self.scales(a, of_a)?, self.scales(b, of_b)?])
            }
            (Product::Scaled(..), _) | (_, [_, ..]) => return invalid("wrong number of operands"),
            _ => None,
        };
        let results = self.multiply_tile(product, [&a, &b, &c], sparsity, scales)?;
        self.write_fragment(d, &results)
    }

    /// The types of D, A, B and C, and what else decides the arithmetic.
    pub(super) fn product(&self, m: &mut Modifiers) -> Lowered<Product> {
        if m.take("f64") {
            let rounding = m.choose(&ROUNDINGS).unwrap_or(Rounding::NearestEven);
            let are_doubles = (0..3).all(|_| m.take("f64"));
            return if are_doubles { Ok(Product::Doubles(rounding)) } else { unknown_form() };
        }
        if m.take("popc") {
            let differing = m.require(&[("xor", true), ("and", false)])?;
            let are_bits = ["s32", "b1", "b1", "s32"].iter().all(|ty| m.take(ty));
            return if are_bits { Ok(Product::Bits { differing }) } else { unknown_form() };
        }
        let d = m.require(ACCUMULATORS)?;
        let nibble = m.choose(NIBBLES);
        let (a, b) = match nibble {
            Some(a) => (a, m.require(NIBBLES)?),
            None => (m.require(ELEMENTS)?, m.require(ELEMENTS)?),
        };
        if m.require(ACCUMULATORS)? != d {
            return unknown_form();
        }
        let core = self.builder.chip.warp_core;
        if m.take("block_scale") {
            let scaling = scaling(m)?;
            if core != WarpCore::Rtx || d != Accumulator::F32 || !scaling.accepts(a, b) {
                return invalid("the tensor core lacks these scaled types");
            }
            return Ok(Product::Scaled(scaling, [a, b]));
        }
        m.take("kind::f8f6f4");
        let saturate = m.take("satfinite");
        let arithmetic = Arithmetic { unit: Unit::MmaSync(core), a, b, d, saturate };
        match nibble {
            _ if !arithmetic.is_legal() => invalid("the tensor core lacks these types"),
            Some(_) => Ok(Product::Nibbles(arithmetic)),
            None => Ok(Product::Step(arithmetic)),
        }
    }

    /// From the operands for the metadata and its selector.
    pub(super) fn sparsity(
        &mut self,
        product: Product,
        kept_bytes: usize,
        is_ordered: bool,
        operands: &[Operand],
    ) -> Lowered<Sparsity> {
        if !matches!(
            product,
            Product::Nibbles(_) | Product::Step(Arithmetic { d: Accumulator::S32, .. })
        ) {
            self.builder.mark_stand_in("a sparse MMA of floats");
        }
        let [metadata, selector] = operands_of(operands)?;
        let (metadata, selector) =
            (self.reg(&vector_of(metadata, 1)?[0], 32)?, self.small_immediate(selector)?);
        let element_bytes = product.element_bits().div_ceil(8);
        Ok(Sparsity { metadata, selector, is_ordered, element_bytes, kept_bytes })
    }

    fn scales(&mut self, data: &Operand, selectors: &Operand) -> Lowered<Scales> {
        let selectors = self.read_fragment(selectors, 2, 16)?;
        let (byte_id, thread_id) = (selectors[0].reg, selectors[1].reg);
        Ok(Scales { data: self.reg(&vector_of(data, 1)?[0], 32)?, byte_id, thread_id })
    }

    pub(super) fn read_fragment(
        &mut self,
        operand: &Operand,
        count: usize,
        bits: u32,
    ) -> Lowered<Vec<Scalar>> {
        let ty = PtxType { number: Number::Unsigned(bits as u8), count: 1 };
        vector_of(operand, count)?.iter().map(|element| self.read_typed(element, ty)).collect()
    }

    pub(super) fn write_fragment(&mut self, operand: &Operand, values: &[Scalar]) -> Lowered {
        let elements = vector_of(operand, values.len())?;
        elements.iter().zip(values).try_for_each(|(element, &value)| self.write(element, value))
    }

    /// Returns D, for a tile of 16 rows or of 8.
    pub(super) fn multiply_tile(
        &mut self,
        product: Product,
        [a, b, c]: [&[Scalar]; 3],
        sparsity: Option<Sparsity>,
        scales: Option<[Scales; 2]>,
    ) -> Lowered<Vec<Scalar>> {
        let [mut a, b] = match product {
            Product::Step(step) => [(a, step.a), (b, step.b)].map(|it| self.without_padding(it)),
            Product::Scaled(scaling, [of_a, of_b]) if !scaling.is_packed() => {
                [(a, of_a), (b, of_b)].map(|it| self.without_padding(it))
            }
            _ => [a.to_vec(), b.to_vec()],
        };
        let (count, bits, mut c) = (c.len(), c[0].bits, c.to_vec());
        // An 8-row tile lies as the upper half of a 16-row one does.
        if a.len() == 1 {
            let zero = self.builder.constant(0, bits);
            a.resize(2, zero);
            c.resize(2 * count, zero);
        }
        let mut results: Vec<Scalar> = c.iter().map(|_| self.builder.fresh(bits)).collect();
        let [d, a, b, c] = [&results, &a, &b, &c].map(|all| all.iter().map(|it| it.reg).collect());
        self.emit(Op::MmaSync(Box::new(MmaSync { product, d, a, b, c, sparsity, scales })))?;
        results.truncate(count);
        Ok(results)
    }

    /// An fp6 element is the low bits of its byte, and an fp4 one the middle bits.
    fn without_padding(&mut self, (words, element): (&[Scalar], Element)) -> Vec<Scalar> {
        let (shift, mask) = match element {
            Element::Float(Float::E2m1) => (2, 0x0f0f_0f0f),
            Element::Float(Float::E2m3 | Float::E3m2) => (0, 0x3f3f_3f3f),
            _ => return words.to_vec(),
        };
        let unpadded = |&word: &Scalar| {
            let word = self.builder.int_with(IntOp::ShiftRightUnsigned, word, shift);
            self.builder.int_with(IntOp::And, word, mask)
        };
        words.iter().map(unpadded).collect()
    }
}

/// Whether two elements of C share a register.
pub(super) fn has_f16_sums(product: Product) -> bool {
    matches!(product, Product::Step(Arithmetic { d: Accumulator::F16, .. }))
}

fn scaling(m: &mut Modifiers) -> Lowered<Scaling> {
    let kind = m.take_any(&["kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"]).unwrap_or_default();
    let count = m.choose(&[("scale_vec::1X", 1), ("scale_vec::2X", 2), ("scale_vec::4X", 4)]);
    Ok(match (kind, count, m.take_any(&["ue8m0", "ue4m3"]).unwrap_or_default()) {
        ("kind::mxf8f6f4", None | Some(1), "ue8m0") => Scaling::Mxf8f6f4,
        ("kind::mxf4", None | Some(2), "ue8m0") | ("kind::mxf4nvf4", Some(2), "ue8m0") => {
            Scaling::Mxf4Block32
        }
        ("kind::mxf4nvf4", Some(4), "ue8m0") => Scaling::Mxf4Block16,
        ("kind::mxf4nvf4", Some(4), "ue4m3") => Scaling::Nvf4,
        _ => return invalid("this `.kind` does not support these scale factors"),
    })
}
