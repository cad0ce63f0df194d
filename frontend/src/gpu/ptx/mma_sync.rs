//! `mma.sync` (9.7.14.5.14), in its dense `m16n8kK` shapes with 32 bytes of K.

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::mma_sync::MmaSync;
use tilesim_isa::mma::{Accumulator, Arithmetic, Unit};

use super::wgmma::{ACCUMULATORS, ELEMENTS};
use super::{Lowered, Lowering, Modifiers, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn mma_sync(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "aligned"]);
        let layouts = [(); 2].map(|()| m.take_any(&["row", "col"]));
        let depth = m.take_with(|part| part.strip_prefix("m16n8k")?.parse::<usize>().ok());
        let (d, a, b) = (m.require(ACCUMULATORS)?, m.require(ELEMENTS)?, m.require(ELEMENTS)?);
        if m.require(ACCUMULATORS)? != d || depth != Some(a.depth()) {
            return unknown_form();
        }
        let arithmetic = Arithmetic { unit: Unit::MmaSync, a, b, d, saturate: m.take("satfinite") };
        if !arithmetic.is_legal() || layouts != [Some("row"), Some("col")] {
            return invalid("the tensor core lacks these types or this layout");
        }
        let words = if d == Accumulator::F16 { 2 } else { 4 };
        let [d, a, b, c] = operands_of(operands)?;
        let (a, b, c) =
            (self.read_words(a, 4)?, self.read_words(b, 2)?, self.read_words(c, words)?);
        let (a, b) = (std::array::from_fn(|at| a[at]), [b[0], b[1]]);
        self.produce_words(d, words, |d| Op::MmaSync(Box::new(MmaSync { arithmetic, d, a, b, c })))
    }
}
