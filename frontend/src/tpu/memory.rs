//! Loads, stores, views of references and scoped allocation.

use tilesim_isa::tpu::{Compute, Manner, Op, Peer, Place, Ref, Size, Slot, Space, Transform};

use super::Lowered;
use super::builder::{Builder, Tile};
use super::types::{self, Element, RefType, TileType};
use crate::mlir::{Attribute, Operation, Value};

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub fn memory_operation(&mut self, op: &Operation) -> Lowered<bool> {
        match op.name {
            "memref.load" | "vector.load" | "tpu.strided_load" => {
                let ty = self.result_type(op)?;
                let place = self.place(op, &op.operands, &ty)?;
                let slot = self.load(place, &ty);
                self.bind(self.result(op)?, slot)?;
            }
            "memref.store" | "vector.store" | "tpu.strided_store" => {
                self.store(op, &op.operands, None)?;
            }
            "tpu.vector_store" => match self.segments(op)?[..] {
                [_, _, _, []] => self.store(op, &op.operands, None)?,
                [_, _, _, &[mask]] => {
                    self.store(op, &op.operands[..op.operands.len() - 1], Some(mask))?;
                }
                _ => return Err(self.malformed(op)),
            },
            "tpu.memref_slice"
            | "tpu.memref_squeeze"
            | "tpu.memref_reshape"
            | "tpu.memref_bitcast"
            | "tpu.memref_pad"
            | "tpu.annotate"
            | "memref.memory_space_cast" => self.view(op)?,
            "tpu.memref_memory_space_is" => {
                let [reference] = op.operands[..] else { return Err(self.malformed(op)) };
                let asked = self.attribute(op, "memory_space", Attribute::case)?;
                let (reference, ty) = self.reference(reference)?;
                let holds = asked
                    .eq_ignore_ascii_case(&self.pin(reference).unwrap_or(ty.space).to_string());
                let slot = self.compute(Compute::Splat(Element::BOOL.lane(holds.into())), &[], 1);
                self.bind(self.result(op)?, slot)?;
            }
            "memref.alloca" | "tpu.sem_alloc" => _ = self.allocate(self.result(op)?)?,
            "tpu.alloca_union" => self.allocate_union(op)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn allocate(&mut self, value: Value) -> Lowered<Ref> {
        let name = self.module.name_of(value).and_then(|name| name.strip_prefix("ref "));
        let buffer =
            types::buffer(self.module, value, name.unwrap_or("a scoped buffer"), self.site)?;
        let result = self.new_reference(value);
        self.share(result, buffer.space)?;
        self.allocations.push(result);
        self.emit(Op::Allocate { result, buffer });
        Ok(result)
    }

    /// A kernel may assume nothing of how the groups overlap, so each gets buffers of its own.
    fn allocate_union(&mut self, op: &Operation) -> Lowered {
        let all = op.results.iter().map(|&value| self.allocate(value));
        let all = all.collect::<Lowered<Vec<_>>>()?;
        let mut start = 0usize;
        for size in self.attribute(op, "group_sizes", Attribute::integers)? {
            let end = start.saturating_add(size as usize);
            self.require(op, end <= all.len())?;
            for &member in &all[start..end] {
                let others = [&all[..start], &all[end..]].concat();
                self.takeovers.push((member, Op::TakeOver { union: all[0], others }));
            }
            start = end;
        }
        self.require(op, start == all.len())
    }

    /// Comes before a write to `target`, and says whether that lies in a `RefUnion`.
    pub fn take_over(&mut self, target: Ref) -> bool {
        let found = self.takeovers.iter().find(|entry| entry.0 == self.roots[target.0]);
        found.map(|entry| entry.1.clone()).map(|op| self.emit(op)).is_some()
    }

    fn pin(&self, reference: Ref) -> Option<Space> {
        *self.pins.get(self.roots[reference.0].0)?
    }

    pub fn segments<'o>(&self, op: &'o Operation) -> Lowered<Vec<&'o [Value]>> {
        op.operand_segments().ok_or_else(|| self.malformed(op))
    }

    /// Where a tile of type `ty` lies. `operands` are a reference and its indices.
    pub fn place(&self, op: &Operation, operands: &[Value], ty: &TileType) -> Lowered<Place> {
        let (&base, indices) = operands.split_first().ok_or_else(|| self.malformed(op))?;
        let (reference, RefType { shape, element, space, .. }) = self.own_reference(base)?;
        let rank = shape.len();
        self.require(op, indices.len() == rank && ty.shape.len() <= rank)?;
        self.require(op, element == Some(ty.element))?;
        if let Space::Hbm | Space::SharedVmem = space {
            return Err(self
                .module
                .invalid(self.site, format!("{space} can be reached only by a DMA")));
        }
        let mut sizes = vec![1; rank - ty.shape.len()];
        sizes.extend(ty.shape.iter().map(|&size| size as i64));
        let steps = op.attribute("strides").and_then(Attribute::integers);
        let steps = steps.filter(|steps| !steps.is_empty()).unwrap_or(vec![1; rank]);
        let is_step = |step| (0..=i32::MAX.into()).contains(step);
        self.require(op, steps.len() == rank && steps.iter().all(is_step))?;
        Ok(Place { reference, starts: self.indices(indices)?, sizes, steps, manner: Manner::Plain })
    }

    pub fn load(&mut self, place: Place, ty: &TileType) -> Slot {
        let result = self.new_slot(ty.lanes());
        self.emit(Op::Load { result, place });
        self.unary(ty.element.decoder(), result)
    }

    /// `operands` are a value, a reference and its indices.
    pub fn store(&mut self, op: &Operation, operands: &[Value], mask: Option<Value>) -> Lowered {
        let (&value, address) = operands.split_first().ok_or_else(|| self.malformed(op))?;
        let (tile, mask) = (self.tile(value)?, mask.map(|mask| self.tile(mask)).transpose()?);
        let mask_type = TileType { shape: tile.ty.shape.clone(), element: Element::BOOL };
        self.require(op, mask.as_ref().is_none_or(|mask| mask.ty == mask_type))?;
        let place = self.place(op, address, &tile.ty)?;
        self.store_at(op, place, &tile, mask.map(|mask| mask.slot));
        Ok(())
    }

    /// Adds to what is there, if `op` says so.
    pub fn store_at(&mut self, op: &Operation, mut place: Place, tile: &Tile, mask: Option<Slot>) {
        let mut value = tile.slot;
        if op.attribute("add").is_some_and(Attribute::is_set) {
            if self.mesh.is_some() {
                place.manner = Manner::Atomic(tile.ty.element.addition(), Peer::default());
            }
            let old = self.load(place.clone(), &tile.ty);
            value = self.add(tile.ty.element, old, value);
        }
        let value = self.unary(tile.ty.element.encoder(), value);
        self.take_over(place.reference);
        self.emit(Op::Store { value, place, mask });
    }

    fn view(&mut self, op: &Operation) -> Lowered {
        let (source, from) =
            self.reference(*op.operands.first().ok_or_else(|| self.malformed(op))?)?;
        let value = self.result(op)?;
        let to = RefType::of(self.module, value, self.site)?;
        let same_width = from.element_bits() == to.element_bits();
        self.require(
            op,
            (from.space == to.space || op.name == "memref.memory_space_cast")
                && (same_width || op.name == "tpu.memref_bitcast"),
        )?;
        if let Some(pin) = self
            .pin(source)
            .filter(|&pin| from.space != to.space && to.space != Space::Hbm && to.space != pin)
        {
            // The cast may be in a branch that is never taken.
            let condition = self.compute(Compute::Splat(0), &[], 1);
            let message =
                format!("a reference is cast to {}, but its array is pinned to {pin}", to.space);
            self.emit(Op::Assert { condition, message });
        }
        let transform = match op.name {
            "tpu.memref_slice" => self.slice_of_reference(op, &from, &to)?,
            "tpu.memref_squeeze" => {
                let mut kept = to.shape.iter().rev().peekable();
                let sizes = from.shape.iter().rev();
                let mut dropped: Vec<_> =
                    sizes.map(|size| kept.next_if_eq(&size).is_none()).collect();
                dropped.reverse();
                let only_ones = from.shape.iter().zip(&dropped).all(|(&n, &d)| !d || n == Some(1));
                self.require(op, kept.next().is_none() && only_ones)?;
                Transform::Squeeze(dropped)
            }
            "tpu.memref_reshape" => {
                let dynamic = || self.unsupported("a reshape of a reference to a dynamic shape");
                Transform::Reshape(to.static_shape().ok_or_else(dynamic)?)
            }
            "tpu.memref_pad" => {
                let dynamic = || self.unsupported("`pad_ref` to a dynamic shape");
                let shape = to.static_shape().ok_or_else(dynamic)?;
                let grows = from.shape.iter().zip(&to.shape).all(|(from, to)| from <= to);
                self.require(op, from.shape.len() == shape.len() && grows)?;
                Transform::Pad(shape)
            }
            _ if same_width => {
                self.require(op, from.shape == to.shape)?;
                self.bind_reference(value, source);
                return Ok(());
            }
            _ => {
                self.require(op, from.shape.len() == to.shape.len())?;
                Transform::Bitcast(to.element_bits())
            }
        };
        let result = self.new_reference(value);
        self.roots[result.0] = self.roots[source.0];
        self.emit(Op::View { result, source, transform });
        Ok(())
    }

    fn slice_of_reference(
        &self,
        op: &Operation,
        from: &RefType,
        to: &RefType,
    ) -> Lowered<Transform> {
        let [_, starts, dynamic_sizes] = self.segments(op)?[..] else {
            return Err(self.malformed(op));
        };
        self.require(op, starts.len() == from.shape.len() && starts.len() == to.shape.len())?;
        let mut dynamic_sizes = self.indices(dynamic_sizes)?.into_iter();
        let ranges = self.indices(starts)?.into_iter().zip(&to.shape).map(|(start, size)| {
            Some(match size {
                Some(size) => (start, Size::Static(*size as i64)),
                None => (start, Size::Dynamic(dynamic_sizes.next()?)),
            })
        });
        Ok(Transform::Slice(ranges.collect::<Option<_>>().ok_or_else(|| self.malformed(op))?))
    }
}
