//! `mma.sync` (9.7.14.5.14), in its dense `m16n8kK` shapes.

use tilesim_isa::gpu::mma_sync::{MmaSync, Product};
use tilesim_isa::gpu::{Op, Reg};
use tilesim_isa::mma::{Accumulator, Arithmetic, Element, Unit};

use super::operands::vector_of;
use super::wgmma::{ACCUMULATORS, ELEMENTS};
use super::{Lowered, Lowering, Modifiers, Scalar, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

const NIBBLES: &[(&str, Element)] = &[("s4", Element::S8), ("u4", Element::U8)];

impl Lowering<'_, '_> {
    pub(super) fn mma_sync(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "aligned"]);
        let layouts = [(); 2].map(|()| m.take_any(&["row", "col"]));
        let depth = m.take_with(|part| part.strip_prefix("m16n8k")?.parse::<usize>().ok());
        let product = product(m)?;
        let (bits, per_word, most) = match product {
            Product::Step(arithmetic) => (32, 4 / arithmetic.a.bytes(), 2),
            Product::Nibbles(_) => (32, 8, 2),
            Product::Doubles => (64, 1, 4),
        };
        // How the compiler expands the shallow fp8 shape has not been measured.
        let least = 1 + usize::from(matches!(product, Product::Step(step) if step.is_expanded()));
        let fits =
            |words: &usize| (least..=most).contains(words) && depth == Some(4 * words * per_word);
        let Some(words) = [1, 2, 4].into_iter().find(fits) else { return unknown_form() };
        if layouts != [Some("row"), Some("col")] {
            return invalid("A must be row-major, and B column-major");
        }

        let is_f16 = matches!(product, Product::Step(Arithmetic { d: Accumulator::F16, .. }));
        let [results, a, b, c] = operands_of(operands)?;
        let results = vector_of(results, if is_f16 { 2 } else { 4 })?;
        let mut read = |vector, count| -> Lowered<Box<[Reg]>> {
            vector_of(vector, count)?.iter().map(|element| self.reg(element, bits)).collect()
        };
        let (a, b, c) = (read(a, 2 * words)?, read(b, words)?, read(c, results.len())?);
        let values: Vec<Scalar> = results.iter().map(|_| self.builder.fresh(bits)).collect();
        let d = values.iter().map(|value| value.reg).collect();
        self.emit(Op::MmaSync(Box::new(MmaSync { product, d, a, b, c })))?;
        results.iter().zip(values).try_for_each(|(result, value)| self.write(result, value))
    }
}

fn product(m: &mut Modifiers) -> Lowered<Product> {
    if m.take("f64") {
        m.take("rn");
        return if (0..3).all(|_| m.take("f64")) { Ok(Product::Doubles) } else { unknown_form() };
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
    let arithmetic = Arithmetic { unit: Unit::MmaSync, a, b, d, saturate: m.take("satfinite") };
    match nibble {
        _ if !arithmetic.is_legal() => invalid("the tensor core lacks these types"),
        Some(_) => Ok(Product::Nibbles(arithmetic)),
        None => Ok(Product::Step(arithmetic)),
    }
}
