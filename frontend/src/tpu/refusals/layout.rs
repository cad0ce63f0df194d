//! How each reference is tiled, and the views that its tiles allow.

use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Parameter, Space, tiling};

use super::indices::Known;
use super::{Compiler, Refusal, Verdict, refuse};
use crate::mlir::{Operation, Value};
use crate::tpu::types::RefType;

pub(super) use tilesim_isa::tpu::{LANES, SUBLANES};

#[derive(Clone)]
pub(super) struct Layout {
    /// The parameter or the scoped allocation that this is a view of.
    pub root: Value,
    pub space: Space,
    /// The rows of a tile.
    pub rows: u64,
    /// Whether the buffer is more than one tile across. If not, its rows are evenly spaced.
    pub is_wide: bool,
    /// Whether this view has only some rows of each tile of a wide buffer.
    pub splits_tiles: bool,
    /// Whether this view has dropped the rows of a type that packs several into a word.
    pub drops_packed_rows: bool,
    /// Why the view cannot be made. It is reported where the view is used.
    pub flaw: Verdict,
}

/// One dimension of a slice.
#[derive(Clone, Copy)]
struct Range {
    start: Known,
    size: Option<u64>,
    size_alignment: u64,
    extent: Option<u64>,
}

impl Range {
    fn fixed(self) -> Option<(u64, u64)> {
        u64::try_from(self.start.constant()?).ok().zip(self.size)
    }

    fn alignment(self) -> u64 {
        self.start.alignment().min(self.size_alignment)
    }

    /// Whether it is made of whole units, counting a ragged one at the dimension's end.
    /// One that leaves its reference passes too, so that the run reports it as out of bounds.
    fn is_in_units_of(self, unit: u64) -> bool {
        let end = self.fixed().map(|(start, size)| start + size);
        let reaches_end = self.size.is_some() && (self.size == self.extent || end == self.extent);
        self.start.alignment() >= unit && (self.size_alignment >= unit || reaches_end)
            || end.zip(self.extent).is_some_and(|(end, extent)| end > extent)
    }

    /// Whether it lies within one tile, or in equal parts on both sides of a tile's edge.
    fn is_within(self, tile: u64) -> bool {
        match self.fixed() {
            Some((start, size)) => size <= tile - start % tile || size == 2 * (tile - start % tile),
            None => {
                self.size.is_some_and(|size| size.is_power_of_two() && self.alignment() >= size)
            }
        }
    }

    fn describe(self) -> String {
        match (self.fixed(), self.size) {
            (Some((start, size)), _) => format!("{start}:{}", start + size),
            (None, size) => {
                let size = size.map_or("a dynamic size".to_owned(), |size| format!("size {size}"));
                match self.start.constant() {
                    Some(start) => format!("of {size} at {start}"),
                    None => format!("of {size} at a dynamic start"),
                }
            }
        }
    }
}

/// The rows of a tile of an array. Types of a byte or less get taller tiles if those fit exactly.
fn tile_rows(shape: &[u64], bits: u64) -> u64 {
    let tall = SUBLANES * 32 / bits;
    match *shape {
        [.., rows, _] if bits <= 8 && rows.is_multiple_of(tall) => tall,
        [.., _, _] => tiling(shape, bits as u32).nth(shape.len() - 2).unwrap_or(1),
        _ => 1,
    }
}

impl Compiler<'_, '_> {
    pub(super) fn lay_out_parameters(&mut self) -> Vec<(SiteId, Verdict)> {
        let mut verdicts = Vec::new();
        for (&value, parameter) in self.parameters.iter().zip(&self.program.parameters) {
            let Parameter::Block { window, .. } = parameter else {
                self.allocate(value, None);
                continue;
            };
            self.allocate(value, Some(&window.array_shape));
            let tile = tile_rows(&window.array_shape, self.bits(value));
            if let ([.., rows, _], [.., all, _]) =
                (&window.block.shape[..], &window.array_shape[..])
                && rows < all
                && !rows.is_multiple_of(tile)
                && tile > SUBLANES
            {
                let name = &window.block.name;
                let refusal = Refusal::new(
                    format!(
                        "the block of `{name}` has {rows} rows, but its array's tiles have {tile}"
                    ),
                    format!("make the block's second-to-last size a multiple of {tile}"),
                );
                verdicts.push((window.site, self.refuse_in(value, refusal)));
            }
        }
        verdicts
    }

    /// A window is tiled as its `array` is.
    fn allocate(&mut self, root: Value, array: Option<&[u64]>) {
        let Ok(ty) = RefType::of(self.module, root, self.program.call_site) else { return };
        let (Some(shape), Some(_), bits @ 2..=32) =
            (ty.static_shape(), ty.element, self.bits(root))
        else {
            return;
        };
        let is_wide = matches!(shape[..], [.., _, columns] if columns > LANES);
        let is_scoped = !self.parameters.contains(&root);
        let has_rows_for = |tile| matches!(shape[..], [.., rows, _] if rows.is_multiple_of(tile));
        let rows = match bits {
            32 if !is_wide => 1,
            16 if is_scoped && self.chip.generation >= 6 && has_rows_for(16) => 16,
            _ => tile_rows(&shape, bits).min(tile_rows(array.unwrap_or(&shape), bits)),
        };
        let layout = Layout {
            root,
            space: ty.space,
            rows,
            is_wide,
            splits_tiles: false,
            drops_packed_rows: false,
            flaw: Ok(()),
        };
        self.layouts.insert(root, layout);
    }

    /// Gives the reference that `op` makes, if any, its layout.
    pub(super) fn lay_out(&mut self, op: &Operation) {
        let [view] = op.results[..] else { return };
        if op.name == "memref.alloca" {
            return self.allocate(view, None);
        }
        let Some(&source) = op.operands.first() else { return };
        let Some(mut layout) = self.layouts.get(&source).cloned() else { return };
        let verdict = match op.name {
            "tpu.memref_slice" => self.slice(op, source, view, &mut layout),
            "tpu.memref_reshape" => self.reshape(source, view, &mut layout),
            "tpu.memref_bitcast" => {
                layout.rows = (layout.rows * self.bits(source) / self.bits(view).max(1)).max(1);
                Ok(())
            }
            "tpu.memref_squeeze" => {
                let [from, to] =
                    [source, view].map(|v| self.reference_shape(v).iter().rev().take(2));
                let has_rows = from.len() == 2;
                if !from.eq(to) {
                    layout.rows = layout.rows.min(self.packing(view));
                    layout.drops_packed_rows |= has_rows && self.packing(view) > 1;
                }
                Ok(())
            }
            "tpu.annotate" | "tpu.memref_pad" => Ok(()),
            _ => return,
        };
        layout.flaw = layout.flaw.and(verdict);
        self.layouts.insert(view, layout);
    }

    fn slice(&self, op: &Operation, source: Value, view: Value, layout: &mut Layout) -> Verdict {
        let [_, starts, sizes] = op.operand_segments().unwrap_or_default()[..] else {
            return Ok(());
        };
        let mut sizes = sizes.iter().map(|&size| self.indices.of(size));
        let shapes = self.reference_shape(view).iter().zip(self.reference_shape(source));
        let range = |(&start, (&size, &extent)): (&Value, (&Option<u64>, _))| {
            let given = if size.is_none() { sizes.next() } else { None };
            let size = size.or_else(|| u64::try_from(given?.constant()?).ok());
            let size_alignment = size.map_or_else(
                || given.map_or(1, Known::alignment),
                |size| 1 << size.trailing_zeros().min(32),
            );
            Range { start: self.indices.of(start), size, size_alignment, extent }
        };
        let ranges: Vec<_> = starts.iter().zip(shapes).map(range).collect();
        let (name, packing) = (self.name(layout.root), self.packing(source));
        let misaligned = |range: Range, what: &str, unit: u64| {
            let range_text = range.describe();
            let message = format!("the slice {range_text} of the {what} of {name} cuts its tiles");
            let promise = match range.fixed() {
                Some(_) => String::new(),
                None => format!(", and say so with `pl.multiple_of(index, {unit})`"),
            };
            Refusal::new(message, format!("make its start and size multiples of {unit}{promise}"))
        };
        if let [.., rows, _] = ranges[..]
            && !rows.is_in_units_of(layout.rows)
        {
            let tile = layout.rows;
            let is_unsure = rows.start == Known::Unsure;
            if !rows.is_in_units_of(packing) {
                let unit = if layout.is_wide { tile } else { packing };
                let why = format!("{packing} rows of this type share each 32-bit word");
                return refuse(misaligned(rows, "rows", unit).because(why));
            } else if layout.is_wide && !rows.is_within(tile) && !is_unsure {
                return refuse(misaligned(rows, "rows", tile).because(format!(
                    "the buffer is more than {LANES} wide, and is stored in tiles of {tile} × {LANES}"
                )));
            }
            layout.rows = rows.alignment().clamp(packing.min(tile), tile);
            layout.splits_tiles = layout.is_wide;
        }
        let (what, unit) = match ranges.len() {
            1 => ("elements", LANES * packing),
            _ => ("columns", LANES),
        };
        match ranges.last() {
            Some(&last) if !last.is_in_units_of(unit) => refuse(
                misaligned(last, what, unit)
                    .because(format!("memory is addressed in rows of {LANES} words")),
            ),
            _ => Ok(()),
        }
    }

    fn reshape(&self, source: Value, view: Value, layout: &mut Layout) -> Verdict {
        let (&[.., Some(rows), Some(columns)], &[.., Some(new_rows), Some(new_columns)]) =
            (self.reference_shape(source), self.reference_shape(view))
        else {
            return Ok(());
        };
        let (name, tile) = (self.name(layout.root), layout.rows);
        let help = "load the value and reshape that, or reshape the array outside the kernel";
        let is_linear = tile == 1 && [columns, new_columns].iter().all(|n| n.is_multiple_of(LANES));
        if is_linear {
            layout.is_wide = new_columns > LANES;
        } else if columns != new_columns {
            let message = format!(
                "a reshape of the reference {name} changes its last size, \
                 from {columns} to {new_columns}"
            );
            return refuse(
                Refusal::new(message, help).because("a view cannot move data between tiles"),
            );
        } else if rows != new_rows && [rows, new_rows].iter().any(|n| !n.is_multiple_of(tile)) {
            let message = format!(
                "a reshape of the reference {name} from {rows} to {new_rows} rows cuts its tiles"
            );
            return refuse(Refusal::new(message, help).because(format!("a tile has {tile} rows")));
        }
        Ok(())
    }

    /// The name of a parameter or a scoped allocation, if it has one.
    pub(super) fn buffer_name(&self, root: Value) -> Option<&str> {
        let name = self.module.name_of(root)?;
        if self.parameters.contains(&root) { Some(name) } else { name.strip_prefix("ref ") }
    }

    /// The same, as a sentence has it.
    pub(super) fn name(&self, root: Value) -> String {
        self.buffer_name(root).map_or("a buffer".to_owned(), |name| format!("`{name}`"))
    }

    pub(super) fn refuse_in(&self, root: Value, refusal: Refusal) -> Verdict {
        refuse(Refusal { buffer: self.buffer_name(root).map(str::to_owned), ..refusal })
    }
}
