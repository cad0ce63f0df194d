//! `tpu.matmul`: dimension numbers become transposes, and precision becomes rounding.

use tilesim_isa::number::Float;
use tilesim_isa::tpu::{Binary, Compute, Matmul, Slot, Unary};

use super::Lowered;
use super::builder::{Builder, Tile};
use super::types::{Element, TileType, integer_lists, is_addressable};
use crate::mlir::{Attribute, Operation};

/// Bounds the panel that the matrix unit lays out, however few columns the product has.
const MAX_DEPTH: usize = 1 << 20;

/// The roles of one operand's axes.
struct Axes {
    batch: Vec<usize>,
    free: Vec<usize>,
    contracted: Vec<usize>,
}

struct DimensionNumbers {
    lhs: Axes,
    rhs: Axes,
    /// For each axis of the result, an operand (0 or 1) and then one of its axes.
    output: Vec<usize>,
}

impl DimensionNumbers {
    fn parse(attribute: &Attribute) -> Option<Self> {
        let Attribute::Dialect { body, .. } = attribute else { return None };
        let [lhs_contracted, rhs_contracted, lhs_free, rhs_free, output, lhs_batch, rhs_batch] =
            integer_lists(body)?.try_into().ok()?;
        Some(DimensionNumbers {
            lhs: Axes { batch: lhs_batch, free: lhs_free, contracted: lhs_contracted },
            rhs: Axes { batch: rhs_batch, free: rhs_free, contracted: rhs_contracted },
            output,
        })
    }

    /// Where each axis of the result is in the order batch, left, right.
    fn output_order(&self) -> Option<Vec<usize>> {
        let DimensionNumbers { lhs, rhs, output } = self;
        let position = |axes: &[usize], axis| axes.iter().position(|&other| other == axis);
        let locate = |pair: &[usize]| {
            let (axes, axis, free_start) = match *pair {
                [0, axis] => (lhs, axis, lhs.batch.len()),
                [1, axis] => (rhs, axis, lhs.batch.len() + lhs.free.len()),
                _ => return None,
            };
            position(&axes.batch, axis).or(position(&axes.free, axis).map(|at| free_start + at))
        };
        output.chunks(2).map(locate).collect()
    }
}

impl Builder<'_, '_> {
    pub fn matmul(&mut self, op: &Operation) -> Lowered<Slot> {
        let [lhs, rhs, accumulator] = self.operands(op)?;
        let numbers = self.attribute(op, "dimension_numbers", DimensionNumbers::parse)?;
        let (left, right) = (&numbers.lhs, &numbers.rhs);
        let element = accumulator.ty.element;
        let integer = [&lhs, &rhs, &accumulator].iter().all(|tile| !tile.ty.element.is_float());

        // The float GEMM takes any strides, which saves attention the transpose of its keys.
        let rhs_transposed = !integer && right.free.last() < right.contracted.first();
        let rhs_order = match rhs_transposed {
            true => [&right.batch[..], &right.free, &right.contracted].concat(),
            false => [&right.batch[..], &right.contracted, &right.free].concat(),
        };
        let a =
            self.transpose(op, &lhs, &[&left.batch[..], &left.free, &left.contracted].concat())?;
        let b = self.transpose(op, &rhs, &rhs_order)?;

        let sizes = |tile: &Tile, axes: &[usize]| -> Vec<usize> {
            axes.iter().map(|&axis| tile.ty.shape[axis]).collect()
        };
        let (batch, depth) = (sizes(&lhs, &left.batch), sizes(&lhs, &left.contracted));
        self.require(op, batch == sizes(&rhs, &right.batch))?;
        self.require(op, depth == sizes(&rhs, &right.contracted))?;
        let (rows, columns) = (sizes(&lhs, &left.free), sizes(&rhs, &right.free));
        let ty = TileType { shape: [&batch[..], &rows, &columns].concat(), element };
        self.require(op, is_addressable(ty.shape.iter().map(|&size| size as u64)))?;
        self.require(op, ty.lanes() == accumulator.ty.lanes())?;

        let [m, k, n] = [rows, depth, columns].map(|sizes| sizes.iter().product());
        let matmul = Matmul { m, k, n, rhs_transposed, integer };
        let operands = [(a, lhs.ty.element), (b, rhs.ty.element)];
        let slot = self.product(op, matmul, operands, ty.lanes())?;
        // The compiler refuses to sum floats as integers, but the kernel runs if checks are off.
        let to_integer = (!integer && !element.is_float()).then_some(Unary::FloatToSigned(32));
        let slot = self.unary(to_integer, slot);
        let order = numbers.output_order().ok_or_else(|| self.malformed(op))?;
        let product = self.transpose(op, &Tile { slot, ty }, &order)?;
        Ok(match self.splats.get(&accumulator.slot) {
            Some(0) => self.unary(element.narrower(), product),
            _ => self.add(element, product, accumulator.slot),
        })
    }

    /// The matrix unit multiplies bf16, so `precision` says how many passes an f32 operand gets.
    pub fn product(
        &mut self,
        op: &Operation,
        matmul: Matmul,
        operands: [(Slot, Element); 2],
        lanes: usize,
    ) -> Lowered<Slot> {
        if matmul.k > MAX_DEPTH {
            return Err(self.unsupported(format!("a matmul that sums over {} terms", matmul.k)));
        }
        let multiply = |builder: &mut Self, a: Slot, b: Slot| {
            builder.compute(Compute::Matmul(matmul), &[a, b], lanes)
        };
        if matmul.integer {
            return Ok(multiply(self, operands[0].0, operands[1].0));
        }
        // Each operand as floats, and its nearest bf16.
        let [(a, a_high), (b, b_high)] = operands.map(|(slot, element)| {
            let slot = self.unary((!element.is_float()).then_some(Unary::SignedToFloat), slot);
            let fits = element.bits() <= 8 || element == Element::Float(Float::Bf16);
            (slot, self.unary((!fits).then_some(Unary::RoundTo(Float::Bf16)), slot))
        });
        match op.attribute("precision").map(Attribute::case) {
            // A product with a vector skips the matrix unit: JAX's tests hold it to 1e-5 on a chip.
            None if matmul.n == 1 && matmul.rhs_transposed => Ok(multiply(self, a, b)),
            None | Some(Some("bf16")) => Ok(multiply(self, a_high, b_high)),
            Some(Some("fp32" | "bf16x9")) => Ok(multiply(self, a, b)),
            Some(Some("bf16x3")) => {
                let [a_low, b_low] = [(a, a_high), (b, b_high)].map(|(whole, high)| {
                    let rest = self.binary(Binary::Sub, whole, high);
                    self.unary(Unary::RoundTo(Float::Bf16), rest)
                });
                let [low_high, high_low, high_high] =
                    [(a_low, b_high), (a_high, b_low), (a_high, b_high)]
                        .map(|(a, b)| multiply(self, a, b));
                let corrections = self.binary(Binary::Add, low_high, high_low);
                Ok(self.binary(Binary::Add, corrections, high_high))
            }
            Some(other) => {
                Err(self.unsupported(format!("the precision `{}`", other.unwrap_or_default())))
            }
        }
    }
}
