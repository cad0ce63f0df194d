//! What a vector subcore does across its lanes: scans, sorts, counts and packing.

use tilesim_isa::tpu::{Across, Binary, Compute, Dimension, Op, Slot};

use crate::mlir::{Attribute, Operation, Value};
use crate::tpu::Lowered;
use crate::tpu::builder::{Builder, Tile};
use crate::tpu::types::Element;

/// Counting equal values takes the square of this.
const MAX_ROW: usize = 1 << 10;

fn is_set(op: &Operation, name: &str) -> bool {
    op.attribute(name).is_some_and(Attribute::is_set)
}

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub(super) fn cross_lane_operation(&mut self, op: &Operation) -> Lowered<bool> {
        let kind = op.attribute("kind").and_then(Attribute::case);
        let results = match (op.name, &op.operands[..]) {
            ("tpu.scan", &[values, ref mask @ ..]) => vec![self.scan(op, values, mask)?],
            ("tpu.sort", &[keys, values, ref mask @ ..]) => {
                let ((keys, mask, size), values) = (self.rows(op, keys, mask)?, self.tile(values)?);
                self.require(op, values.ty.shape == keys.ty.shape)?;
                let (is_float, is_descending) =
                    (keys.ty.element.is_float(), is_set(op, "descending"));
                if is_float {
                    self.function.stand_ins.mark("sort", op.site);
                }
                let order =
                    self.across(Across::Order { is_float, is_descending }, size, keys.slot, mask);
                let gather = Compute::Gather { axis: Dimension { size, stride: 1 }, picks: size };
                let sorted = |tile| self.compute(gather.clone(), &[tile, order], keys.ty.lanes());
                [mask, keys.slot, values.slot].map(sorted).into()
            }
            ("tpu.scan_count", &[mask, values]) => {
                let (values, mask, size) = self.rows(op, values, &[mask])?;
                if values.ty.element.is_float() {
                    self.function.stand_ins.mark("scan_count", op.site);
                }
                [Across::IsLast, Across::Occurrences]
                    .map(|it| self.across(it, size, values.slot, mask))
                    .into()
            }
            ("tpu.all_reduce", &[mask]) => vec![self.reduce_mask(op, mask)?],
            ("tpu.reduce_index", &[mask]) if kind == Some("find_first_set") => {
                vec![self.reduce_mask(op, mask)?]
            }
            ("tpu.pack_subelements", _) => vec![self.pack_subelements(op)?],
            ("tpu.unpack_subelements", _) => vec![self.unpack_subelements(op)?],
            _ => return Ok(false),
        };
        self.bind_all(op, &op.results, &results).map(|()| true)
    }

    /// The values, their mask, and the length of a row.
    fn rows(
        &mut self,
        op: &Operation,
        values: Value,
        mask: &[Value],
    ) -> Lowered<(Tile, Slot, usize)> {
        let values = self.tile(values)?;
        let size = *values.ty.shape.last().ok_or_else(|| self.malformed(op))?;
        let axis = op.attribute("dimension");
        if values.ty.element.bits() != 32
            || size > MAX_ROW
            || axis.is_some_and(|it| it.integer() != Some(values.ty.shape.len() as i64 - 1))
        {
            return Err(self.unsupported(format!(
                "a `{}` other than along rows of up to {MAX_ROW} elements of 32 bits",
                op.name
            )));
        }
        let mask = match &self.tiles(mask)?[..] {
            [] => self.splat(!0, values.ty.lanes()),
            [Tile { slot, ty }] if ty.shape == values.ty.shape && ty.element == Element::BOOL => {
                *slot
            }
            _ => return Err(self.malformed(op)),
        };
        Ok((values, mask, size))
    }

    fn across(&mut self, how: Across, size: usize, values: Slot, mask: Slot) -> Slot {
        self.compute(Compute::Across(how, size), &[values, mask], self.lanes(values))
    }

    /// Pallas promises that the lanes before the first enabled one pass through, but not for a sum.
    fn scan(&mut self, op: &Operation, values: Value, mask: &[Value]) -> Lowered<Slot> {
        let (Tile { slot, ty }, mask, size) = self.rows(op, values, mask)?;
        let kind = self.attribute(op, "kind", Attribute::case)?;
        let combine = match (kind, ty.element.is_float()) {
            ("sum", _) => ty.element.addition(),
            ("max" | "maxf", true) => Binary::Maximum,
            ("min" | "minf", true) => Binary::Minimum,
            ("max" | "maxui", false) => Binary::MaxUnsigned,
            ("min" | "minui", false) => Binary::MinUnsigned,
            ("maxsi", false) => Binary::MaxSigned,
            ("minsi", false) => Binary::MinSigned,
            _ => return Err(self.unsupported(format!("the scan `{kind}` of this type"))),
        };
        if combine == Binary::Add {
            self.function.stand_ins.mark("cumsum", op.site);
        }
        let scanned = self.across(Across::Scan(combine), size, slot, mask);
        if kind != "sum" || self.splats.get(&mask) == Some(&!0) {
            return Ok(scanned);
        }
        let has_begun = self.across(Across::Scan(Binary::Or), size, mask, mask);
        let (result, name) = (self.new_slot(ty.lanes()), "a sum before its first enabled lane");
        self.emit(Op::Undefined { result, value: slot, name });
        Ok(self.compute(Compute::Select, &[scanned, result, has_begun], ty.lanes()))
    }

    /// How many lanes are true, or which is the first.
    fn reduce_mask(&mut self, op: &Operation, mask: Value) -> Lowered<Slot> {
        let (mask, ty) = (self.tile(mask)?, self.result_type(op)?);
        let (size, lanes) = (mask.ty.lanes(), ty.lanes());
        self.require(op, mask.ty.element == Element::BOOL && ty.element == Element::Int(32))?;
        if mask.ty.shape.last() != Some(&size)
            || lanes != if op.name == "tpu.all_reduce" { size } else { 1 }
        {
            return Err(self.unsupported("a reduction of a packed mask, or of several rows"));
        }
        let axis = Dimension { size, stride: 1 };
        let (op, terms) = match self.attribute(op, "kind", Attribute::case)? {
            "sum" => (Binary::AddInt, self.binary_with(Binary::And, mask.slot, 1)),
            "find_first_set" => {
                let numbers = self.compute(Compute::Iota(vec![axis]), &[], size);
                let none = self.splat(size as u32, size);
                (
                    Binary::MinSigned,
                    self.compute(Compute::Select, &[numbers, none, mask.slot], size),
                )
            }
            kind => return Err(self.unsupported(format!("the reduction `{kind}` of a mask"))),
        };
        let reduced = self.compute(Compute::Reduce { op, axis }, &[terms], 1);
        Ok(self.restride(reduced, 0, vec![Dimension { size: lanes, stride: 0 }]))
    }

    /// The parts take turns lane by lane, or else follow each other.
    fn is_interleaved(&self, op: &Operation, narrow: Element, wide: Element) -> Lowered<bool> {
        if narrow.is_float() != wide.is_float() || 2 * narrow.bits() != wide.bits() {
            return Err(self.unsupported("packing other than into half the bits of the same kind"));
        }
        self.attribute(op, "pack_format", |format| match format.case()? {
            "interleaved" => Some(true),
            "compressed" => Some(false),
            _ => None,
        })
    }

    fn pack_subelements(&mut self, op: &Operation) -> Lowered<Slot> {
        let ([low, high], ty) = (self.operands(op)?, self.result_type(op)?);
        let positions = self.attribute(op, "positions", Attribute::integers)?;
        self.require(op, low.ty == high.ty && positions == [0, 1])?;
        let lanes = low.ty.lanes();
        let outer = if self.is_interleaved(op, ty.element, low.ty.element)? { lanes } else { 1 };
        let both = self.compute(Compute::Concatenate { outer }, &[low.slot, high.slot], 2 * lanes);
        Ok(self.unary(ty.element.narrower(), both))
    }

    fn unpack_subelements(&mut self, op: &Operation) -> Lowered<Slot> {
        let ([packed], ty) = (self.operands(op)?, self.result_type(op)?);
        let (part, size) = (self.natural(op, "index")? as usize, ty.lanes());
        self.require(op, part < 2 && packed.ty.lanes() == 2 * size)?;
        if op.attribute("integer_extended").is_some_and(|it| !it.is_set()) {
            return Err(self.unsupported("unpacking that leaves the high bits undefined"));
        }
        let (offset, stride) = match self.is_interleaved(op, packed.ty.element, ty.element)? {
            true => (part, 2),
            false => (part * size, 1),
        };
        let part = self.restride(packed.slot, offset, vec![Dimension { size, stride }]);
        Ok(self
            .unary(packed.ty.element.unsigned().filter(|_| is_set(op, "unsigned_integers")), part))
    }
}
