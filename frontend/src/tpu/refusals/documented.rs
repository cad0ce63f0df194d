//! The rules that JAX's documentation and tests state, for every chip.

use tilesim_isa::tpu::{LANES, SUBLANES, Space, VREG_LANES};

use super::{Compiler, Refusal, Verdict, refuse};
use crate::mlir::{Attribute, Operation};

/// The vector registers that one matrix unit's accumulators hold: 128 entries of 8 × 256.
const ACCUMULATOR_VREGS: u64 = 256;

impl Compiler<'_, '_> {
    pub(super) fn documented(&self, op: &Operation) -> Verdict {
        match op.name {
            "tpu.memref_pad" => self.padding(op),
            name if name.starts_with("tpu.matmul_") => {
                self.has_results(op)?;
                self.matrix_operand(op)?;
                self.accumulator_room(op)
            }
            _ => Ok(()),
        }
    }

    /// The compiler chooses the tiles, so only what the largest do not hold is refused.
    fn padding(&self, op: &Operation) -> Verdict {
        let (&[source], &[view]) = (&op.operands[..], &op.results[..]) else { return Ok(()) };
        let Some(layout) = self.layouts.get(&source).filter(|it| it.space != Space::Smem) else {
            return Ok(());
        };
        let (from, rows) = (self.reference_shape(source), SUBLANES * self.packing(source));
        for (axis, sizes) in from.iter().zip(self.reference_shape(view)).enumerate() {
            let tile = match from.len() - axis {
                1 if axis == 0 => rows * LANES,
                1 => LANES,
                2 => rows,
                _ => 1,
            };
            if let (&Some(size), &Some(padded)) = sizes
                && padded > size.next_multiple_of(tile)
            {
                let (name, most) = (self.name(layout.root), size.next_multiple_of(tile));
                let refusal = Refusal::new(
                    format!("`pad_ref` takes dimension {axis} of {name} from {size} to {padded}"),
                    format!("pad it to {most} at most, or load it and use `jnp.pad`"),
                );
                let why = "a reference can be padded only to the end of its last tile";
                return self.refuse_in(layout.root, refusal.because(why));
            }
        }
        Ok(())
    }

    fn has_results(&self, op: &Operation) -> Verdict {
        match (op.name, self.chip.generation >= 7) {
            ("tpu.matmul_acc_lhs", false) => refuse(
                Refusal::new(
                    "this chip's matrix units have no accumulators",
                    "use `pltpu.matmul_lhs_fifo` and `pltpu.matmul_pop_fifo`",
                )
                .worded("MatmulAccLhsOp not supported on TPU generations < 7"),
            ),
            ("tpu.matmul_lhs_fifo", true) => refuse(
                Refusal::new(
                    "this chip's matrix units have no result FIFO",
                    "use `pltpu.matmul_acc_lhs` and `pltpu.matmul_pop`",
                )
                .worded("MatmulLhsFifoOp not supported on TPU generations >= 7"),
            ),
            _ => Ok(()),
        }
    }

    fn matrix_operand(&self, op: &Operation) -> Verdict {
        // `num_mxus` and `mxu_column_size` of JAX's `TpuInfo`.
        let (units, size) = if self.chip.generation >= 6 { (2, 256) } else { (4, 128) };
        if let Some(unit) = number(op, "mxu_index").filter(|&unit| unit >= units) {
            return refuse(Refusal::new(
                format!("MXU {unit} does not exist: a core has {units}"),
                "keep `mxu_index` below `pltpu.get_tpu_info().num_mxus`",
            ));
        }
        let Some(&operand) = op.operands.first() else { return Ok(()) };
        let (shape, depth) =
            (self.vector_shape(operand), size << u32::from(self.bits(operand) < 8));
        let rows = SUBLANES * self.packing(operand);
        let (side, needed) = if op.name == "tpu.matmul_push_rhs" {
            let mut needed = [depth, size];
            needed.rotate_left(op.attribute("transpose").is_some_and(Attribute::is_set).into());
            ("right", (shape != needed).then(|| format!("the shape {needed:?}")))
        } else {
            let fits = matches!(*shape, [m, k] if m.is_multiple_of(rows) && k == depth);
            ("left", (!fits).then(|| format!("{depth} columns and a multiple of {rows} rows")))
        };
        needed.map_or(Ok(()), |needed| {
            refuse(Refusal::new(
                format!("a matrix unit's {side} operand has the shape {shape:?}"),
                format!("cut or pad it to {needed}"),
            ))
        })
    }

    fn accumulator_room(&self, op: &Operation) -> Verdict {
        let tile = op.operands.first().or(op.results.first());
        let rows = tile.and_then(|&tile| self.vector_shape(tile).first());
        let Some((address, rows)) = number(op, "acc").zip(rows) else { return Ok(()) };
        let end = address + (rows * 2 * LANES).div_ceil(VREG_LANES as u64);
        if end <= ACCUMULATOR_VREGS {
            return Ok(());
        }
        let message = format!(
            "an accumulator of {rows} rows at address {address} ends at {end}, \
             but a matrix unit has {ACCUMULATOR_VREGS} addresses"
        );
        let refusal =
            Refusal::new(message, "accumulate fewer rows at a time, or use the other MXU");
        refuse(Refusal { is_over_capacity: true, ..refusal })
    }
}

fn number(op: &Operation, name: &str) -> Option<u64> {
    op.attribute(name)?.integer()?.try_into().ok()
}
