//! The check of a `wgmma`, in JAX's order: tracing, Pallas's lowering, then Mosaic's.

use super::element::Element;
use super::operand::{Operand, SWIZZLES, check_capacity, check_declarations};
use super::{MemorySpace, MmaError as E, Swizzles, Tcgen05Mma, Wgmma, repair};
use crate::config::nearest::mending;
use crate::config::rule_table::require;
use crate::config::tmem_ref::Sizes;
use crate::config::{Check, Semantics};
use tilesim_isa::Target;
use tilesim_isa::feature::Feature;
use tilesim_isa::number::Dtype;
use tilesim_isa::target::Chip;

/// The rows of one instruction.
const M: u64 = 64;

impl Wgmma {
    /// Checks the operation, and returns the swizzles that its operands have.
    pub fn swizzles(&self, target: Target) -> Result<Swizzles, E> {
        let gpu = match target.chip {
            Chip::Gpu(gpu) if gpu.features.has(Feature::Wgmma) => gpu,
            _ => return Err(E::WgmmaTarget { target: target.name }),
        };
        require!(self.lhs_memory_space != MemorySpace::Tmem, E::WgmmaLhsSpace);
        let (lhs, rhs) = (self.lhs(self.k), self.rhs(self.n));
        lhs.check_sizes("lhs")?;
        rhs.check_sizes("rhs")?;
        let shared_lhs = (self.lhs_memory_space == MemorySpace::Smem).then_some(lhs);
        check_declarations(shared_lhs, rhs)?;

        let acc = self.accumulator_shape();
        require!(
            acc == [self.m, self.n] && rhs.shape[0] == self.k,
            E::WgmmaShapes { lhs: Sizes(lhs.shape), rhs: Sizes(rhs.shape), acc: Sizes(acc) }
        );
        let both_f8 = Element::of(lhs.dtype).is_f8() && Element::of(rhs.dtype).is_f8();
        require!(
            lhs.dtype == rhs.dtype || both_f8,
            E::WgmmaMixed { lhs: lhs.dtype, rhs: rhs.dtype }
        );
        check_capacity(gpu, shared_lhs, rhs, 0)?;
        require!(
            !matches!(self.acc_dtype, Dtype::Uint(_) | Dtype::Bool),
            E::UnsignedAccumulator { acc: self.acc_dtype }
        );

        let swizzle = match self.lowering_semantics {
            Semantics::Lane => self.declared_swizzle(shared_lhs, rhs)?,
            Semantics::Warpgroup => self.inferred_swizzle(shared_lhs, rhs)?,
        };
        self.check_types(swizzle)?;
        self.check_instructions(shared_lhs, rhs, swizzle)?;
        Ok(Swizzles { lhs: shared_lhs.map(|_| swizzle), rhs: swizzle })
    }

    /// The tiles of an lhs in registers, if they do not fit it.
    fn misfit_register_tiles(&self) -> Option<&'static str> {
        let (columns, tiles) = match self.lhs_dtype.bits() {
            8 => (16, "((64, 16), (16, 16), (8, 16), (4,))"),
            _ => (8, "((64, 8), (16, 8), (8, 8), (2,))"),
        };
        let in_registers = self.lhs_memory_space == MemorySpace::Registers;
        (in_registers && !self.k.is_multiple_of(columns)).then_some(tiles)
    }

    fn declared_swizzle(&self, lhs: Option<Operand>, rhs: Operand) -> Result<u32, E> {
        let Wgmma { m, n, k, .. } = *self;
        require!(m.is_multiple_of(M) && n.is_multiple_of(8), E::AccumulatorTiles { m, n });
        if let Some(tiles) = self.misfit_register_tiles() {
            return Err(E::RegisterTiles { tiles, shape: Sizes([m, k]) });
        }
        if let Some(lhs) = lhs {
            require!(
                lhs.swizzle.is_some() || !lhs.transposed,
                E::WgmmaBareTranspose { side: "lhs" }
            );
            let swizzle = lhs.swizzle.ok_or(E::WgmmaBareLhs)?;
            let (tile, expected) = (Sizes(lhs.tile(swizzle)), Sizes(lhs.core_tile(swizzle)));
            require!(tile == expected, E::WgmmaLhsTile { tile, expected });
        }
        require!(rhs.swizzle.is_some() || !rhs.transposed, E::WgmmaBareTranspose { side: "rhs" });
        let swizzle = rhs.swizzle.ok_or(E::BareRhs)?;
        if let Some(lhs) = lhs {
            require!(lhs.swizzle == rhs.swizzle, E::WgmmaSwizzles);
            require!(rhs.has_core_tile(swizzle), E::WgmmaRhsTile);
        }
        Ok(swizzle)
    }

    fn inferred_swizzle(&self, lhs: Option<Operand>, rhs: Operand) -> Result<u32, E> {
        let (element, acc) = (Element::of(self.lhs_dtype), Element::of(self.acc_dtype));
        require!(element.accumulators().is_some(), E::VerifierElement { element });
        require!(acc.is_accumulator(), E::VerifierAccumulator { acc });
        require!(self.m.is_multiple_of(M), E::VerifierRows { m: self.m });
        if let Some(tiles) = self.misfit_register_tiles() {
            return Err(E::RegisterCast { tiles, shape: Sizes([self.m, self.k]) });
        }
        require!(self.n.is_multiple_of(8), E::AccumulatorLayout { shape: Sizes([self.m, self.n]) });
        rhs.check_tileable()?;
        let fits =
            |&swizzle: &u32| rhs.admits(swizzle) && lhs.is_none_or(|lhs| lhs.admits(swizzle));
        let swizzle = SWIZZLES.into_iter().find(fits).ok_or(E::NoLayouts)?;
        require!(element != Element::I8 || acc == Element::I32, E::IntegersIntoFloats { acc });
        Ok(swizzle)
    }

    fn check_types(&self, swizzle: u32) -> Result<(), E> {
        if self.lhs_memory_space == MemorySpace::Registers {
            let element = Element::of(self.lhs_dtype);
            let supported = element.accumulators().is_some() && element != Element::F32;
            require!(supported, E::RegisterElement { element });
            require!(element != Element::I8 || swizzle != 32, E::RegisterSwizzle);
            let keeps_sign = self.lowering_semantics == Semantics::Lane;
            require!(!(keeps_sign && self.lhs_dtype == Dtype::Uint(8)), E::RegisterUnsigned);
        }
        let (element, acc) = (Element::of(self.rhs_dtype), Element::of(self.acc_dtype));
        let allowed = element.accumulators().ok_or(E::ElementType { element })?;
        require!(allowed.contains(acc), E::WgmmaAccumulator { element, allowed, acc });
        Ok(())
    }

    fn check_instructions(
        &self,
        lhs: Option<Operand>,
        rhs: Operand,
        swizzle: u32,
    ) -> Result<(), E> {
        let Wgmma { n, k, .. } = *self;
        let width = rhs.elements(swizzle);
        require!(n <= 256, E::WgmmaColumns { n });
        require!(k.is_multiple_of(width), E::Depth { multiple: width, k });
        let lhs_transposed = lhs.is_some_and(|lhs| lhs.transposed);
        require!(!lhs_transposed || width <= M, E::InstructionSplitsTile { size: M, width });

        // Only beside an lhs in registers can the rhs's tiles still have other than 8 rows.
        let [rows, _] = rhs.tile(swizzle);
        if rows != 8 {
            let single_row_of_tiles = rhs.transposed && rows == n && n < width;
            require!(
                rows == width || single_row_of_tiles,
                E::TileRows { swizzle, bits: rhs.dtype.bits(), width, rows }
            );
            require!(
                !rhs.transposed || n == rows || k == width,
                E::LargeTiles { tiles: n / rows, stride: k * rows, tile: width * width }
            );
        }
        let along_k = !lhs_transposed && rhs.transposed;
        require!(along_k || rhs.dtype.bits() == 16, E::WgmmaTranspose);
        Ok(())
    }
}

impl Check for Wgmma {
    type Error = E;

    fn check(&self, target: Target) -> Result<(), E> {
        self.swizzles(target).map(drop)
    }

    fn repairs(&self, target: Target, error: &E) -> Vec<Wgmma> {
        let mma = Tcgen05Mma::from(self.clone());
        let groups = repair::candidates(&mma, error);
        let operands = |group: Vec<Tcgen05Mma>| group.into_iter().map(|c| c.operands).collect();
        mending(groups.map(operands), target, error)
    }
}
