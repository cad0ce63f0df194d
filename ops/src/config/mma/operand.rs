//! An operand in shared memory: its declaration, and the swizzles that it can have.

use super::element::Element;
use super::{MmaError as E, Wgmma};
use crate::config::nearest::MAX_SIZE;
use crate::config::rule_table::require;
use crate::config::tmem_ref::Sizes;
use tilesim_isa::number::Dtype;
use tilesim_isa::target::Gpu;

/// Widest first, as layout inference tries them.
pub(super) const SWIZZLES: [u32; 3] = [128, 64, 32];

/// The swizzles, in bytes, that an MMA's operands have once layouts are inferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Swizzles {
    /// `None` if the lhs is not in shared memory.
    pub lhs: Option<u32>,
    /// Always there, since the rhs is in shared memory.
    pub rhs: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Operand {
    /// As the MMA sees it.
    pub shape: [u64; 2],
    pub dtype: Dtype,
    pub swizzle: Option<u32>,
    tiling: Option<[u64; 2]>,
    pub transposed: bool,
}

impl Wgmma {
    pub(super) fn lhs(&self, columns: u64) -> Operand {
        Operand {
            shape: [self.m, columns],
            dtype: self.lhs_dtype,
            swizzle: self.lhs_swizzle,
            tiling: self.lhs_tiling,
            transposed: self.lhs_transpose,
        }
    }

    pub(super) fn rhs(&self, columns: u64) -> Operand {
        Operand {
            shape: [self.rhs_k.unwrap_or(self.k), columns],
            dtype: self.rhs_dtype,
            swizzle: self.rhs_swizzle,
            tiling: self.rhs_tiling,
            transposed: self.rhs_transpose,
        }
    }

    pub(super) fn accumulator_shape(&self) -> [u64; 2] {
        self.acc_shape.unwrap_or([self.m, self.n])
    }
}

impl Operand {
    /// Keeps the arithmetic of all later rules in range.
    pub fn check_sizes(&self, name: &'static str) -> Result<(), E> {
        check_sizes(name, self.shape)?;
        self.tiling.map_or(Ok(()), |tiling| check_sizes("tiling", tiling))?;
        let bits = self.dtype.bits();
        require!(bits.is_power_of_two(), E::ElementType { element: Element::of(self.dtype) });
        Ok(())
    }

    pub fn stored_shape(&self) -> [u64; 2] {
        let [rows, columns] = self.shape;
        if self.transposed { [columns, rows] } else { self.shape }
    }

    /// The elements in a swizzle of this many bytes.
    pub fn elements(&self, swizzle: u32) -> u64 {
        8 * u64::from(swizzle) / u64::from(self.dtype.bits())
    }

    /// The tile that the tensor core reads.
    pub fn core_tile(&self, swizzle: u32) -> [u64; 2] {
        [8, self.elements(swizzle)]
    }

    pub fn tile(&self, swizzle: u32) -> [u64; 2] {
        self.tiling.filter(|_| self.swizzle.is_some()).unwrap_or(self.core_tile(swizzle))
    }

    pub fn has_core_tile(&self, swizzle: u32) -> bool {
        self.tile(swizzle) == self.core_tile(swizzle)
    }

    fn divides_into(&self, tile: [u64; 2]) -> bool {
        let [rows, columns] = self.stored_shape();
        rows.is_multiple_of(tile[0]) && columns.is_multiple_of(tile[1])
    }

    fn check_transforms(&self) -> Result<(), E> {
        let Some(swizzle) = self.swizzle else { return Ok(()) };
        let (shape, tile, width) =
            (self.stored_shape(), self.tile(swizzle), self.elements(swizzle));
        require!(
            self.divides_into(tile),
            E::PartialTile { shape: Sizes(shape), tile: Sizes(tile) }
        );
        let tiled = Sizes([shape[0] / tile[0], shape[1] / tile[1], tile[0], tile[1]]);
        require!(tile[1] == width, E::TileWidth { swizzle, width, tiled });
        Ok(())
    }

    /// Layout inference first asks whether any swizzle could do.
    pub fn check_tileable(&self) -> Result<(), E> {
        let [rows, columns] = self.core_tile(32);
        let tile = Sizes(if self.transposed { [columns, rows] } else { [rows, columns] });
        require!(
            self.divides_into([rows, columns]),
            E::NoTiling { shape: Sizes(self.shape), tile }
        );
        Ok(())
    }

    /// Whether layout inference can give the operand this swizzle.
    pub fn admits(&self, swizzle: u32) -> bool {
        self.swizzle.is_none_or(|declared| declared == swizzle)
            && self.has_core_tile(swizzle)
            && self.divides_into(self.core_tile(swizzle))
    }
}

pub(super) fn check_sizes(name: &'static str, shape: [u64; 2]) -> Result<(), E> {
    let in_range = shape.iter().all(|size| (1..=MAX_SIZE).contains(size));
    require!(in_range, E::Size { name, shape: Sizes(shape) });
    Ok(())
}

/// The rules for declaring the operands that lie in shared memory.
pub(super) fn check_declarations(lhs: Option<Operand>, rhs: Operand) -> Result<(), E> {
    let mut operands = lhs.iter().chain([&rhs]);
    for swizzle in operands.clone().filter_map(|operand| operand.swizzle) {
        require!(SWIZZLES.contains(&swizzle), E::Swizzle { swizzle });
    }
    operands.try_for_each(Operand::check_transforms)
}

pub(super) fn check_capacity(
    gpu: &Gpu,
    lhs: Option<Operand>,
    rhs: Operand,
    extra_bytes: u64,
) -> Result<(), E> {
    let allocated = |operand: &Operand| {
        let bits = operand.shape[0] * operand.shape[1] * u64::from(operand.dtype.bits());
        bits.div_ceil(8).next_multiple_of(1024)
    };
    let bytes = lhs.iter().chain([&rhs]).map(allocated).sum::<u64>() + extra_bytes;
    let limit = gpu.smem_bytes_per_block;
    require!(bytes <= limit.into(), E::SmemCapacity { bytes, limit });
    Ok(())
}
