//! The loads, stores and DMAs that a reference's tiles allow.

use tilesim_isa::tpu::Space;

use super::layout::{LANES, Layout};
use super::{Compiler, Refusal, Verdict, refuse};
use crate::mlir::{Attribute, Operation, Value};

/// A load or a store.
pub(super) struct Access<'a> {
    pub reference: Value,
    pub starts: &'a [Value],
    /// What is loaded or stored.
    pub value: Value,
    pub is_store: bool,
}

impl Compiler<'_, '_> {
    pub(super) fn as_access<'o>(&self, op: &'o Operation) -> Option<Access<'o>> {
        let (value, address, is_store) = match op.name {
            "vector.load" | "tpu.strided_load" | "memref.load" => {
                (*op.results.first()?, &op.operands[..], false)
            }
            "tpu.vector_store" | "vector.store" | "tpu.strided_store" | "memref.store" => {
                (*op.operands.first()?, &op.operands[1..], true)
            }
            _ => return None,
        };
        let (&reference, rest) = address.split_first()?;
        let starts = rest.get(..self.reference_shape(reference).len())?;
        Some(Access { reference, starts, value, is_store })
    }

    pub(super) fn memory_operation(&self, op: &Operation) -> Verdict {
        if matches!(op.name, "tpu.enqueue_dma" | "tpu.wait_dma" | "tpu.wait_dma2") {
            return op.operands.iter().try_for_each(|&end| self.through(end, |l| self.copied(l)));
        }
        let Some(access) = self.as_access(op) else { return Ok(()) };
        self.through(access.reference, |layout| {
            // A scalar can be anywhere in SMEM.
            if layout.space != Space::Vmem {
                return Ok(());
            }
            layout.flaw.clone()?;
            if op.name.starts_with("tpu.strided") {
                let strides = op.attribute("strides").and_then(Attribute::integers);
                return self.strided(&access, layout, &strides.unwrap_or_default());
            }
            self.aligned(&access, layout)?;
            self.whole_tiles(&access, layout)?;
            self.whole_words(&access, layout)
        })
    }

    /// Applies a rule to a reference's layout, and names its buffer in the refusal.
    fn through(&self, reference: Value, rule: impl FnOnce(&Layout) -> Verdict) -> Verdict {
        let Some(layout) = self.layouts.get(&reference) else { return Ok(()) };
        rule(layout).or_else(|refusal| self.refuse_in(layout.root, *refusal))
    }

    fn copied(&self, layout: &Layout) -> Verdict {
        layout.flaw.clone()?;
        if layout.drops_packed_rows {
            let name = self.name(layout.root);
            let refusal = Refusal::new(
                format!("a DMA takes a view of {name} that drops its second-to-last dimension"),
                "keep that dimension on both ends of the copy",
            );
            return refuse(refusal.because("several rows of this type share each 32-bit word"));
        }
        Ok(())
    }

    fn describe(&self, access: &Access, layout: &Layout) -> String {
        let verb = if access.is_store { "store to" } else { "load from" };
        format!("{verb} {}", self.name(layout.root))
    }

    /// A constant start may be anywhere. A dynamic one must be at a tile's edge.
    fn aligned(&self, access: &Access, layout: &Layout) -> Verdict {
        let packing = self.packing(access.reference);
        let is_one_row = matches!(self.vector_shape(access.value), [.., 1, _]);
        let has_free_rows = packing == 1 && (is_one_row || !layout.is_wide);
        let units = match access.starts {
            [_] => vec![("index", LANES * packing)],
            _ => vec![("column", LANES), ("row", if has_free_rows { 1 } else { layout.rows })],
        };
        for (&start, (what, unit)) in access.starts.iter().rev().zip(units) {
            let start = self.indices.of(start);
            if start.is_dynamic() && start.alignment() < unit {
                let access = self.describe(access, layout);
                let message = format!(
                    "a {access} starts at a dynamic {what} that may not be a multiple of {unit}"
                );
                let help = format!(
                    "if it is one, pass `pl.multiple_of(index, {unit})`; \
                     if not, access whole tiles, and move the data with `pltpu.roll`"
                );
                return refuse(Refusal::new(message, help).because(
                    "the compiler must prove that a dynamic start is at the edge of a tile",
                ));
            }
        }
        Ok(())
    }

    /// A DMA can go through a view of part of each tile, but a register cannot.
    fn whole_tiles(&self, access: &Access, layout: &Layout) -> Verdict {
        let is_wide =
            matches!(self.reference_shape(access.reference), [.., _, Some(n)] if *n > LANES);
        let loads_rows = !access.is_store
            && matches!(self.vector_shape(access.value), [.., rows, _] if *rows > 1);
        if layout.splits_tiles && is_wide && (layout.rows > 1 || loads_rows) {
            let access = self.describe(access, layout);
            return refuse(Refusal::new(
                format!("a {access} goes through a view that has only some rows of its tiles"),
                "index the reference itself, as in `ref[rows, :]` for `ref.at[rows, :][...]`",
            ));
        }
        Ok(())
    }

    /// A store of rank 1 masks the parts of words that it leaves alone.
    fn whole_words(&self, access: &Access, layout: &Layout) -> Verdict {
        let (&[start], &[size]) = (access.starts, self.vector_shape(access.value)) else {
            return Ok(());
        };
        let (bits, unit) = (self.bits(access.value), LANES * self.packing(access.value));
        let is_whole = self.indices.of(start).alignment() >= unit && size.is_multiple_of(unit);
        if access.is_store && bits < self.chip.narrowest_mask_bits.into() && !is_whole {
            let access = self.describe(access, layout);
            let refusal = Refusal::new(
                format!("a {access} of rank 1 covers only part of a row of {unit} elements"),
                format!("store multiples of {unit} elements, or give the buffer two dimensions"),
            );
            return refuse(refusal.because(format!("this chip cannot mask {bits}-bit elements")));
        }
        Ok(())
    }

    fn strided(&self, access: &Access, layout: &Layout, strides: &[i64]) -> Verdict {
        let (packing, bits) = (self.packing(access.reference), self.bits(access.reference));
        let lacks = |what: &str, help: &str| {
            let access = self.describe(access, layout);
            refuse(Refusal::new(format!("a strided {access} {what}"), help))
        };
        let as_words = "view the buffer as 32-bit words with `ref.bitcast`, or use a 32-bit type";
        let ([.., row_stride, column_stride], [.., _, column]) = (strides, access.starts) else {
            return lacks(
                "has rank 1",
                "give the buffer rows of 128 elements, and stride over those",
            );
        };
        let column = self.indices.of(*column);
        if *column_stride != 1 {
            return lacks("has a stride in its last dimension", "transpose, and stride over rows");
        } else if layout.is_wide {
            let help = "give the buffer a last size of 128, with the rest in a leading dimension";
            return lacks("needs a buffer that is at most 128 wide", help);
        } else if column.is_dynamic() || column.constant().is_some_and(|column| column != 0) {
            return lacks(
                "must start at the constant column 0",
                "access whole rows, and slice the value",
            );
        } else if packing == 1 {
            return Ok(());
        } else if access.is_store {
            return lacks(&format!("has {bits}-bit elements"), as_words);
        } else if access.starts.iter().any(|&start| self.indices.of(start).is_dynamic()) {
            return lacks(&format!("of {bits}-bit elements has a dynamic start"), as_words);
        }
        let rows = self.vector_shape(access.value).iter().rev().nth(1).copied();
        let all_rows =
            self.reference_shape(access.reference).iter().rev().nth(1).copied().flatten();
        if *row_stride != 1 && rows.into_iter().chain(all_rows).any(|n| !n.is_multiple_of(packing))
        {
            let what =
                format!("needs a multiple of {packing} rows, in the buffer and in the result");
            return lacks(&what, as_words);
        }
        Ok(())
    }
}
