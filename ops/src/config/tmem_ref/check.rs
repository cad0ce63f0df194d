//! The check of a TMEM reference, in JAX's order.

use super::{Access, Sizes, TmemLayout, TmemRef, TmemRefError as E, View, check_total_columns};
use crate::config::rule_table::require;
use crate::config::{Check, Semantics};
use tilesim_isa::Target;
use tilesim_isa::feature::Feature;
use tilesim_isa::number::{Dtype, Float};
use tilesim_isa::target::Chip;

impl TmemRef {
    /// Where its elements lie. This checks only its own declaration, not the view or the access.
    pub fn layout(&self) -> Result<TmemLayout, E> {
        TmemLayout::infer(&self.shape, self.dtype, self.packed, self.collective)
    }

    /// Likewise for the second allocation, if there is an `other_shape`.
    pub fn other_layout(&self) -> Result<Option<TmemLayout>, E> {
        let infer =
            |shape| TmemLayout::infer(shape, Dtype::Float(Float::F32), None, self.other_collective);
        self.other_shape.as_deref().map(infer).transpose()
    }

    fn check_load(&self, layout: TmemLayout) -> Result<(), E> {
        let lane = self.lowering_semantics == Semantics::Lane;
        require!(!(lane && self.aliased && layout.is_folded()), E::AliasRows);

        let ([rows, columns], tile) = (layout.shape(), layout.tile());
        let [start, size] = self.column_slice.unwrap_or([0, columns]);
        let shape = Sizes([rows, size]);
        let whole_tiles = start.is_multiple_of(tile[1]) && size.is_multiple_of(tile[1]);
        if lane {
            require!(start.is_multiple_of(tile[1]), E::SliceStart);
            require!(whole_tiles, E::PartialTile { shape, tile: Sizes(tile) });
        }
        match self.view {
            Some(View::Reshape) => {
                return Err(E::ReshapedLoad { shape: Sizes([rows / 2, size * 2]) });
            }
            Some(_) => return Err(E::TransposedLoad),
            None => {}
        }
        require!(whole_tiles, E::SliceLayout);
        // Under warpgroup semantics, the uses of the value choose its register layout.
        if lane && self.dtype.bits() < 16 {
            require!(layout.packing() > 1, E::UnpackedLoad { layout });
        } else if lane {
            require!(size.is_multiple_of(8), E::LoadColumns { shape });
        }
        Ok(())
    }
}

impl Check for TmemRef {
    type Error = E;

    fn check(&self, target: Target) -> Result<(), E> {
        let has_tmem = matches!(target.chip, Chip::Gpu(gpu) if gpu.features.has(Feature::Tcgen05));
        require!(has_tmem, E::Target { target: target.name });
        let (layout, other) = (self.layout()?, self.other_layout()?);
        let mixed = other.is_some() && self.collective != self.other_collective;
        require!(!(mixed && self.aliased), E::AliasCollective);
        let reordered_or_loaded = self.view.is_some() || self.access.is_some();
        let is_used = reordered_or_loaded || self.sliced || self.column_slice.is_some();
        require!(self.shape.len() == 2 || !is_used, E::Batch { shape: Sizes(self.shape.clone()) });
        if let Some([start, size]) = self.column_slice {
            let columns = layout.shape()[1];
            require!(size > 0, E::Size { columns: size });
            require!(start < columns, E::SliceOutside { start, columns });
            require!(size <= columns - start, E::SliceOverhangs { start, size, columns });
        }
        require!(self.view != Some(View::TransposeRef), E::TransposedView);
        require!(!mixed, E::MixedCollective);

        let own = layout.allocated_columns();
        let others = other.map_or(0, TmemLayout::allocated_columns);
        check_total_columns(if self.aliased { own.max(others) } else { own + others })?;

        match (self.access, self.lowering_semantics) {
            (None, _) => Ok(()),
            (Some(Access::AsyncLoad), _) => self.check_load(layout),
            (Some(Access::Load), _) => Err(E::PlainLoad),
            (Some(Access::Store), Semantics::Lane) => Err(E::PlainStore),
            (Some(Access::Store), Semantics::Warpgroup) => Err(E::PlainStoreInWarpgroup),
        }
    }

    fn repairs(&self, target: Target, error: &E) -> Vec<TmemRef> {
        super::repair::repairs(self, target, error)
    }
}
