//! A subcore's loads and stores. Those in which each lane has an address become one for each lane.

use tilesim_isa::tpu::{Across, Binary, Compute, Manner, Op, Peer, Place, Slot};

use crate::mlir::{Attribute, Operation, Value};
use crate::tpu::Lowered;
use crate::tpu::builder::{Builder, Tile};
use crate::tpu::types::{Element, TileType};

/// Each lane takes a few instructions.
const MAX_LANES: usize = 1 << 10;

/// Where each lane of a vector goes.
struct Lanes {
    /// Of one element. Each start is a scalar, or has a lane for each lane.
    place: Place,
    mask: Option<Slot>,
}

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub(super) fn subcore_access(&mut self, op: &Operation) -> Lowered<bool> {
        // The operands without the mask, and the mask.
        let (mut address, mask) = match op.name {
            "tpu.load" | "tpu.fetch_and_add_sync" => (&op.operands[..], None),
            "tpu.store"
            | "tpu.vector_load"
            | "tpu.vector_load_idx"
            | "tpu.vector_store"
            | "tpu.vector_store_idx" => match self.segments(op)?.last() {
                Some(&&[mask]) => (&op.operands[..op.operands.len() - 1], Some(mask)),
                _ => (&op.operands[..], None),
            },
            "tpu.compress_store_vreg"
            | "tpu.expand_load_vreg"
            | "tpu.vector_compress_store"
            | "tpu.vector_expand_load" => {
                let (&mask, address) =
                    op.operands.split_last().ok_or_else(|| self.malformed(op))?;
                (address, Some(mask))
            }
            _ => return Ok(false),
        };
        // From JAX 0.12.2 on, this mask is an operand.
        let is_whole = match (op.name, op.attribute("sublane_mask"), address.split_last()) {
            (_, Some(mask), _) => mask.list().is_some_and(|it| it.iter().all(Attribute::is_set)),
            ("tpu.load" | "tpu.store", None, Some((&mask, rest))) => {
                address = rest;
                self.splats.get(&self.tile(mask)?.slot) == Some(&!0)
            }
            _ => true,
        };
        if !is_whole
            || op.attribute("sublane_stride").is_some_and(|it| it.integer() != Some(1))
            || (op.name == "tpu.store" && mask.is_some())
        {
            return Err(self.unsupported(format!("a `{}` of some lanes", op.name)));
        }
        let is_indexed = op.name.ends_with("_idx");
        match (op.name, &op.results[..], address) {
            ("tpu.fetch_and_add_sync", &[result], &[ref address @ .., value, subcore]) => {
                self.fetch_and_add(op, address, [value, subcore, result])?;
            }
            (_, &[result], _) => {
                let ty = self.tile_type(result)?;
                let slot = if is_indexed || mask.is_some() {
                    let lanes = self.lanes_of(op, address, mask, &ty)?;
                    self.load_lanes(&lanes, &ty)
                } else {
                    let place = self.place(op, address, &ty)?;
                    self.load(place, &ty)
                };
                self.bind(result, slot)?;
            }
            (_, [], &[value, ref address @ ..]) if is_indexed || mask.is_some() => {
                let tile = self.tile(value)?;
                let lanes = self.lanes_of(op, address, mask, &tile.ty)?;
                self.store_lanes(op, &lanes, &tile);
            }
            (_, [], _) => self.store(op, address, None)?,
            _ => return Err(self.malformed(op)),
        }
        Ok(true)
    }

    /// For an access by indices, or else for one whose enabled lanes are neighbours in memory.
    fn lanes_of(
        &mut self,
        op: &Operation,
        address: &[Value],
        mask: Option<Value>,
        ty: &TileType,
    ) -> Lowered<Lanes> {
        let (lanes, mask) = (ty.lanes(), mask.map(|mask| self.tile(mask)).transpose()?);
        let along = op.attribute("compress_dim").or(op.attribute("expand_dim"));
        if ty.element.bits() != 32
            || lanes > MAX_LANES
            || ty.shape.last() != Some(&lanes)
            || along.is_some_and(|it| it.integer() != Some(ty.shape.len() as i64 - 1))
        {
            return Err(self.unsupported(format!(
                "a `{}` other than of one row of up to {MAX_LANES} elements of 32 bits",
                op.name
            )));
        }
        let mask_type = TileType { shape: ty.shape.clone(), element: Element::BOOL };
        self.require(op, mask.as_ref().is_none_or(|mask| mask.ty == mask_type))?;
        let (mask, scalar) = (mask.map(|it| it.slot), TileType { shape: Vec::new(), ..*ty });
        if let Some(mask) = mask.filter(|_| !op.name.ends_with("_idx")) {
            let mut place = self.place(op, address, &scalar)?;
            let first = place.starts.pop().ok_or_else(|| self.malformed(op))?;
            let (ones, all) = (self.binary_with(Binary::And, mask, 1), self.splat(!0, lanes));
            let scan = Compute::Across(Across::Scan(Binary::AddInt), lanes);
            let counts = self.compute(scan, &[ones, all], lanes);
            let before = self.binary(Binary::SubInt, counts, ones);
            let first = self.broadcast(op, &Tile { slot: first, ty: scalar }, &[lanes])?;
            place.starts.push(self.binary(Binary::AddInt, before, first));
            return Ok(Lanes { place, mask: Some(mask) });
        }
        let (&base, indices) = address.split_first().ok_or_else(|| self.malformed(op))?;
        let ((reference, memory), indices) = (self.own_reference(base)?, self.tiles(indices)?);
        let (rank, index_type) =
            (indices.len(), TileType { element: Element::Int(32), ..mask_type });
        self.require(op, memory.shape.len() == rank && memory.element == Some(ty.element))?;
        self.require(op, indices.iter().all(|it| it.ty == index_type))?;
        let (starts, manner) = (indices.iter().map(|it| it.slot).collect(), Manner::Indexed);
        let place = Place { reference, starts, sizes: vec![1; rank], steps: vec![1; rank], manner };
        Ok(Lanes { place, mask })
    }

    fn lane(&mut self, tile: Slot, lane: usize) -> Slot {
        if self.lanes(tile) == 1 { tile } else { self.restride(tile, lane, Vec::new()) }
    }

    /// Emits `access` so that it runs only if the lane is enabled.
    fn in_lane(&mut self, lanes: &Lanes, lane: usize, access: impl FnOnce(&mut Self, Place)) {
        let is_enabled = lanes.mask.map(|mask| self.lane(mask, lane));
        let to_end = is_enabled.map(|it| self.jump_ahead(Some(it)));
        let starts = lanes.place.starts.iter().map(|&start| self.lane(start, lane)).collect();
        access(self, Place { starts, ..lanes.place.clone() });
        to_end.into_iter().for_each(|jump| self.land(jump));
    }

    fn load_lanes(&mut self, lanes: &Lanes, ty: &TileType) -> Slot {
        let (value, scalar) = (self.splat(!0, 1), TileType { shape: Vec::new(), ..*ty });
        let mut results = Vec::new();
        for lane in 0..ty.lanes() {
            let result = self.new_slot(1);
            if lanes.mask.is_some() {
                self.emit(Op::Undefined { result, value, name: "a masked-off lane" });
            }
            self.in_lane(lanes, lane, |builder, place| {
                let operands = vec![builder.load(place, &scalar)];
                builder.emit(Op::Compute { result, function: Compute::Copy, operands });
            });
            results.push(result);
        }
        self.compute(Compute::Concatenate { outer: 1 }, &results, ty.lanes())
    }

    /// Of lanes with one address, the highest wins, and sums start from the lowest: see `vector_store_idx`.
    fn store_lanes(&mut self, op: &Operation, lanes: &Lanes, tile: &Tile) {
        for lane in 0..tile.ty.lanes() {
            self.in_lane(lanes, lane, |builder, place| {
                let ty = TileType { shape: Vec::new(), ..tile.ty };
                let slot = builder.lane(tile.slot, lane);
                builder.store_at(op, place, &Tile { slot, ty }, None);
            });
        }
    }

    fn fetch_and_add(
        &mut self,
        op: &Operation,
        address: &[Value],
        [value, subcore, result]: [Value; 3],
    ) -> Lowered {
        let (amount, ty) = (self.index(value)?, self.tile_type(result)?);
        self.require(op, ty == TileType { shape: Vec::new(), element: Element::Int(32) })?;
        let peer = Peer { subcore: Some(self.index(subcore)?), ..Peer::default() };
        let manner = Manner::Atomic(Binary::AddInt, peer);
        let place = Place { manner, ..self.place(op, address, &ty)? };
        self.expose(peer, &[place.reference]);
        let old = self.load(place.clone(), &ty);
        let value = self.binary(Binary::AddInt, old, amount);
        self.emit(Op::Store { value, place, mask: None });
        self.bind(result, old)
    }
}
