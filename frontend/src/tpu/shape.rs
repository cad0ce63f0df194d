//! Operations that move lanes about or combine them along an axis.

use tilesim_isa::tpu::{Binary, Compute, Dimension, Slot};

use super::Lowered;
use super::builder::{Builder, Tile};
use super::types::{Element, TileType};
use crate::mlir::{Attribute, Operation};

pub(super) fn naturals(attribute: &Attribute) -> Option<Vec<usize>> {
    attribute.integers()?.into_iter().map(|value| value.try_into().ok()).collect()
}

/// Whether `axes` are below `rank`, with none repeated.
fn are_distinct_axes(axes: &[usize], rank: usize) -> bool {
    axes.iter().enumerate().all(|(at, axis)| *axis < rank && !axes[..at].contains(axis))
}

/// The same walk in the fewest dimensions, so that the innermost run is as long as it can be.
fn coalesce(dimensions: impl IntoIterator<Item = Dimension>) -> Vec<Dimension> {
    let mut merged: Vec<Dimension> = Vec::new();
    for inner in dimensions.into_iter().filter(|dimension| dimension.size > 1) {
        match merged.last_mut() {
            Some(outer) if outer.stride == inner.size * inner.stride => {
                *outer = Dimension { size: outer.size * inner.size, stride: inner.stride };
            }
            _ => merged.push(inner),
        }
    }
    merged
}

fn reduction_named(kind: &str, element: Element) -> Option<Binary> {
    Some(match (kind, element.is_float()) {
        ("add", true) => Binary::Add,
        ("mul", true) => Binary::Mul,
        ("maximumf", true) => Binary::Maximum,
        ("minimumf", true) => Binary::Minimum,
        ("add", false) => Binary::AddInt,
        ("mul", false) => Binary::MulInt,
        ("maxsi", false) => Binary::MaxSigned,
        ("minsi", false) => Binary::MinSigned,
        ("maxui", false) => Binary::MaxUnsigned,
        ("minui", false) => Binary::MinUnsigned,
        ("and", false) => Binary::And,
        ("or", false) => Binary::Or,
        ("xor", false) => Binary::Xor,
        _ => return None,
    })
}

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub fn shape_operation(&mut self, op: &Operation) -> Lowered<bool> {
        let slot = match op.name {
            "vector.shape_cast" | "tpu.reshape" => self.operands::<1>(op)?[0].slot,
            "vector.broadcast" => {
                let [source] = self.operands(op)?;
                self.broadcast(op, &source, &self.result_type(op)?.shape)?
            }
            "tpu.transpose" => {
                let [source] = self.operands(op)?;
                self.transpose(op, &source, &self.attribute(op, "permutation", naturals)?)?
            }
            "vector.extract" => {
                if op.operands.len() > 1 {
                    return Err(self.unsupported("`vector.extract` at a dynamic position"));
                }
                let position = self.attribute(op, "static_position", naturals)?;
                self.slice(op, &position, &vec![1; position.len()])?
            }
            "vector.extract_strided_slice" => {
                let steps = self.attribute(op, "strides", naturals)?;
                if steps.iter().any(|&step| step != 1) {
                    return Err(self.unsupported("a slice of a value with a step other than 1"));
                }
                let starts = self.attribute(op, "offsets", naturals)?;
                self.slice(op, &starts, &self.attribute(op, "sizes", naturals)?)?
            }
            "tpu.iota" => self.iota(op)?,
            "tpu.concatenate" => self.concatenate(op)?,
            "tpu.dynamic_rotate" => self.rotate(op)?,
            "tpu.dynamic_gather" => self.gather(op)?,
            "vector.multi_reduction" => self.reduce(op)?,
            "tpu.reduce_index" => self.reduce_index(op)?,
            "arith.bitcast" | "vector.bitcast" | "tpu.bitcast" => self.bitcast(op)?,
            "tpu.conv" => self.convolve(op)?,
            "tpu.matmul" => self.matmul(op)?,
            _ => return Ok(false),
        };
        self.bind(self.result(op)?, slot)?;
        Ok(true)
    }

    pub fn restride(&mut self, source: Slot, offset: usize, dimensions: Vec<Dimension>) -> Slot {
        let lanes = dimensions.iter().map(|dimension| dimension.size).product();
        let dimensions = coalesce(dimensions);
        if lanes == self.lanes(source)
            && matches!(dimensions[..], [] | [Dimension { stride: 1, .. }])
        {
            return source;
        }
        match self.splats.get(&source) {
            Some(&lane) => self.compute(Compute::Splat(lane), &[], lanes),
            None => self.compute(Compute::Restride { offset, dimensions }, &[source], lanes),
        }
    }

    pub fn broadcast(&mut self, op: &Operation, source: &Tile, shape: &[usize]) -> Lowered<Slot> {
        self.require(op, source.ty.shape.len() <= shape.len())?;
        let added = shape.len() - source.ty.shape.len();
        let mut dimensions = Vec::new();
        for (axis, &size) in shape.iter().enumerate() {
            dimensions.push(match axis.checked_sub(added).map(|axis| source.ty.dimension(axis)) {
                None | Some(Dimension { size: 1, .. }) => Dimension { size, stride: 0 },
                Some(kept) if kept.size == size => kept,
                Some(_) => return Err(self.malformed(op)),
            });
        }
        Ok(self.restride(source.slot, 0, dimensions))
    }

    pub fn transpose(&mut self, op: &Operation, source: &Tile, order: &[usize]) -> Lowered<Slot> {
        let rank = source.ty.shape.len();
        self.require(op, order.len() == rank && are_distinct_axes(order, rank))?;
        let dimensions = order.iter().map(|&axis| source.ty.dimension(axis)).collect();
        Ok(self.restride(source.slot, 0, dimensions))
    }

    /// Slices the leading dimensions, and keeps the others whole.
    fn slice(&mut self, op: &Operation, starts: &[usize], sizes: &[usize]) -> Lowered<Slot> {
        let [Tile { slot, ty }] = self.operands(op)?;
        self.require(op, starts.len() == sizes.len() && starts.len() <= ty.shape.len())?;
        let mut dimensions: Vec<_> = (0..ty.shape.len()).map(|axis| ty.dimension(axis)).collect();
        let mut offset = 0;
        for ((dimension, &start), &size) in dimensions.iter_mut().zip(starts).zip(sizes) {
            self.require(op, size > 0 && start.saturating_add(size) <= dimension.size)?;
            offset += start * dimension.stride;
            dimension.size = size;
        }
        Ok(self.restride(slot, offset, dimensions))
    }

    fn iota(&mut self, op: &Operation) -> Lowered<Slot> {
        let ty = self.result_type(op)?;
        let counted = self.attribute(op, "dimensions", naturals)?;
        self.require(op, are_distinct_axes(&counted, ty.shape.len()) && !ty.element.is_float())?;
        let mut dimensions: Vec<_> =
            ty.shape.iter().map(|&size| Dimension { size, stride: 0 }).collect();
        let mut stride = 1;
        for &axis in counted.iter().rev() {
            dimensions[axis].stride = stride;
            stride *= ty.shape[axis];
        }
        let slot = self.compute(Compute::Iota(coalesce(dimensions)), &[], ty.lanes());
        Ok(self.unary(ty.element.narrower(), slot))
    }

    fn concatenate(&mut self, op: &Operation) -> Lowered<Slot> {
        let (ty, parts) = (self.result_type(op)?, self.tiles(&op.operands)?);
        let axis = self.axis(op, "dimension", ty.shape.len())?;
        self.require(op, parts.iter().all(|part| agree_but_for(axis, &part.ty, &ty)))?;
        let slots: Vec<_> = parts.iter().map(|part| part.slot).collect();
        let lanes = parts.iter().map(|part| part.ty.lanes()).fold(0, usize::saturating_add);
        let outer = ty.shape[..axis].iter().product();
        Ok(self.compute(Compute::Concatenate { outer }, &slots, lanes))
    }

    fn rotate(&mut self, op: &Operation) -> Lowered<Slot> {
        let [Tile { slot, ty }, amount] = self.operands(op)?;
        let rank = ty.shape.len();
        let axis = self.axis(op, "dimension", rank)?;
        let mut skew = None;
        if op.attribute("stride").is_some() {
            let step = self.attribute(op, "stride", |step| step.integer()?.try_into().ok())?;
            let along = self.axis(op, "stride_dimension", rank)?;
            self.require(op, along != axis)?;
            skew = Some((step, ty.dimension(along)));
        }
        let function = Compute::Rotate { axis: ty.dimension(axis), skew };
        Ok(self.compute(function, &[slot, amount.slot], ty.lanes()))
    }

    fn gather(&mut self, op: &Operation) -> Lowered<Slot> {
        let [source, indices] = self.operands(op)?;
        let [axis] = self.attribute(op, "dimensions", naturals)?[..] else {
            return Err(self.unsupported("a gather along several dimensions"));
        };
        self.require(op, agree_but_for(axis, &source.ty, &indices.ty))?;
        let function =
            Compute::Gather { axis: source.ty.dimension(axis), picks: indices.ty.shape[axis] };
        Ok(self.compute(function, &[source.slot, indices.slot], indices.ty.lanes()))
    }

    fn reduce(&mut self, op: &Operation) -> Lowered<Slot> {
        let [Tile { mut slot, mut ty }, initial] = self.operands(op)?;
        let kind = self.attribute(op, "kind", Attribute::case)?;
        let unknown = || self.unsupported(format!("the reduction `{kind}`"));
        let combine = reduction_named(kind, ty.element).ok_or_else(unknown)?;
        let axes = self.attribute(op, "reduction_dims", naturals)?;
        self.require(op, are_distinct_axes(&axes, ty.shape.len()))?;
        for axis in axes {
            let function = Compute::Reduce { op: combine, axis: ty.dimension(axis) };
            ty.shape[axis] = 1;
            slot = self.compute(function, &[slot], ty.lanes());
        }
        self.require(op, initial.ty.lanes() == ty.lanes())?;
        let slot = self.binary(combine, slot, initial.slot);
        Ok(self.unary(ty.element.narrower(), slot))
    }

    fn reduce_index(&mut self, op: &Operation) -> Lowered<Slot> {
        let [Tile { slot, ty }] = self.operands(op)?;
        let axis = ty.dimension(self.axis(op, "axis", ty.shape.len())?);
        let largest = match self.attribute(op, "kind", Attribute::case)? {
            "arg_max" if ty.element.is_float() => true,
            "arg_min" if ty.element.is_float() => false,
            kind => return Err(self.unsupported(format!("the reduction `{kind}` of this type"))),
        };
        let function = Compute::ArgExtreme { largest, axis };
        let slot = self.compute(function, &[slot], ty.lanes() / axis.size);
        Ok(self.unary(self.result_type(op)?.element.narrower(), slot))
    }

    /// `tpu.bitcast` changes the number of rows, and `vector.bitcast` that of columns.
    fn bitcast(&mut self, op: &Operation) -> Lowered<Slot> {
        let ([source], ty) = (self.operands(op)?, self.result_type(op)?);
        let (from, to) = (source.ty.element.bits(), ty.element.bits());
        let mut slot = self.unary(source.ty.element.encoder(), source.slot);
        if from != to {
            let resized = ty.shape.len().wrapping_sub(if op.name == "tpu.bitcast" { 2 } else { 1 });
            let same_size = source.ty.lanes() * from as usize == ty.lanes() * to as usize;
            self.require(op, same_size && agree_but_for(resized, &source.ty, &ty))?;
            let (bits, columns) = (from.min(to), ty.dimension(resized).stride);
            let parts = (from.max(to) / bits) as usize;
            let function = match from < to {
                true => Compute::PackRows { parts, bits, columns },
                false => Compute::UnpackRows { parts, bits, columns },
            };
            slot = self.compute(function, &[slot], ty.lanes());
        }
        Ok(self.unary(ty.element.decoder(), slot))
    }
}

/// Whether both shapes have `axis`, and differ nowhere else.
fn agree_but_for(axis: usize, a: &TileType, b: &TileType) -> bool {
    let (a, b) = (&a.shape, &b.shape);
    axis < a.len() && a.len() == b.len() && a[..axis] == b[..axis] && a[axis + 1..] == b[axis + 1..]
}
