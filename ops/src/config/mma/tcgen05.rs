//! The check of a `tcgen05_mma`, in JAX's order: tracing, Pallas's lowering, then Mosaic's.

use super::element::{Element, Elements};
use super::operand::{Operand, SWIZZLES, check_capacity, check_declarations, check_sizes};
use super::{MemorySpace, MmaError as E, Swizzles, Tcgen05Mma, repair};
use crate::config::nearest::mending;
use crate::config::rule_table::require;
use crate::config::tmem_ref::{
    ALLOCATION_STEP, Sizes, TmemLayout, TmemRefError, check_total_columns,
};
use crate::config::{Check, Semantics};
use tilesim_isa::Target;
use tilesim_isa::feature::Feature;
use tilesim_isa::target::{Chip, Gpu};

/// The shared memory that `tcgen05.alloc` writes its address to.
const TMEM_ADDRESS_BYTES: u64 = 4;

/// An MMA whose references are soundly declared.
struct Declared<'a> {
    mma: &'a Tcgen05Mma,
    lhs: Operand,
    rhs: Operand,
    /// If the lhs is in TMEM.
    lhs_layout: Option<TmemLayout>,
}

impl Tcgen05Mma {
    /// Checks the operation, and returns the swizzles that its operands have.
    pub fn swizzles(&self, target: Target) -> Result<Swizzles, E> {
        let gpu = match target.chip {
            Chip::Gpu(gpu) if gpu.features.has(Feature::Tcgen05) => gpu,
            _ => return Err(E::Tcgen05Target { target: target.name }),
        };
        let swizzles = match &self.ptx {
            Some(form) => form.check(self, gpu, target.name)?,
            None => self.check_as_jax(gpu)?,
        };
        // JAX leaves this to the assembler.
        let is_integer = Element::of(self.operands.lhs_dtype) == Element::I8;
        let has_kind = !is_integer || gpu.features.has(Feature::Tcgen05Integers);
        require!(has_kind, E::Tcgen05Integers { target: target.name });
        Ok(swizzles)
    }

    fn check_as_jax(&self, gpu: &Gpu) -> Result<Swizzles, E> {
        let declared = self.declare(gpu)?;
        require!(!(declared.lhs_layout.is_some() && declared.lhs.transposed), E::TmemTranspose);
        let swizzles = match self.operands.lowering_semantics {
            Semantics::Lane => declared.declared_swizzles()?,
            Semantics::Warpgroup => declared.inferred_swizzles()?,
        };
        declared.check_lhs(swizzles)?;
        declared.check_half_height(swizzles.rhs)?;
        declared.check_types()?;
        declared.check_columns()?;
        declared.check_depth(swizzles)?;
        declared.check_instructions(swizzles.rhs)?;
        Ok(swizzles)
    }

    fn declare(&self, gpu: &Gpu) -> Result<Declared<'_>, E> {
        let (operands, collective) = (&self.operands, self.collective);
        let lhs = operands.lhs(operands.k >> u32::from(self.sparse));
        let rhs = operands.rhs(operands.n >> u32::from(collective));
        lhs.check_sizes("lhs")?;
        rhs.check_sizes("rhs")?;

        let acc = operands.accumulator_shape();
        let in_tmem = |space, shape: [u64; 2], dtype, packed| match space {
            MemorySpace::Tmem => {
                TmemLayout::infer(&shape, dtype, Some(packed), collective).map(Some)
            }
            _ => Ok(None),
        };
        let acc_layout = in_tmem(self.acc_memory_space, acc, operands.acc_dtype, false)?;
        let lhs_layout =
            in_tmem(operands.lhs_memory_space, lhs.stored_shape(), lhs.dtype, self.lhs_packed)?;
        let shared_lhs = (operands.lhs_memory_space == MemorySpace::Smem).then_some(lhs);
        check_declarations(shared_lhs, rhs)?;
        self.check_shapes(acc, lhs.shape, rhs.shape)?;
        let acc_layout = acc_layout.ok_or(E::AccumulatorSpace)?;
        require!(operands.lhs_memory_space != MemorySpace::Registers, E::Tcgen05LhsSpace);

        let columns = acc_layout.allocated_columns()
            + lhs_layout.map_or(0, TmemLayout::allocated_columns)
            + self.scale_and_metadata_columns()?;
        check_capacity(gpu, shared_lhs, rhs, TMEM_ADDRESS_BYTES)?;
        check_total_columns(columns)?;
        Ok(Declared { mma: self, lhs, rhs, lhs_layout })
    }

    fn check_shapes(&self, acc: [u64; 2], lhs: [u64; 2], rhs: [u64; 2]) -> Result<(), E> {
        require!(acc[0] == lhs[0], E::LhsRows { acc: Sizes(acc), lhs: Sizes(lhs) });
        let (columns, expected) = if self.collective {
            (2 * rhs[1], "n * 2) in collective mode")
        } else {
            (rhs[1], "n)")
        };
        require!(acc[1] == columns, E::RhsColumns { expected, acc: Sizes(acc), rhs: Sizes(rhs) });
        let k = lhs[1] << u32::from(self.sparse);
        require!(k == rhs[0], E::Contraction { lhs: Sizes(lhs), rhs: Sizes(rhs) });
        Ok(())
    }

    fn scale_columns(&self) -> u64 {
        self.operands.k.checked_div(self.scale_block).unwrap_or(0)
    }

    fn scale_and_metadata_columns(&self) -> Result<u64, TmemRefError> {
        let whole_cells = |columns: u64, per_cell| {
            let (shape, tile) = (Sizes([128, columns]), Sizes([128, per_cell]));
            require!(columns.is_multiple_of(per_cell), TmemRefError::PartialTile { shape, tile });
            Ok::<u64, TmemRefError>(columns)
        };
        let (operands, mut total) = (&self.operands, 0);
        if self.scale_dtype.is_some() {
            let rows_per_tile = if self.collective && operands.m == 64 { 256 } else { 128 };
            let lhs = whole_cells(self.scale_columns(), 4)?;
            let rhs = lhs * operands.n.div_ceil(rows_per_tile);
            total += lhs.next_multiple_of(ALLOCATION_STEP) + rhs.next_multiple_of(ALLOCATION_STEP);
        }
        if self.sparse {
            let indices = operands.k / if operands.lhs_dtype.bits() == 4 { 4 } else { 2 };
            total += (whole_cells(indices, 16)? / 16).next_multiple_of(ALLOCATION_STEP);
        }
        Ok(total)
    }
}

impl Declared<'_> {
    fn shared_lhs(&self) -> Option<Operand> {
        self.lhs_layout.is_none().then_some(self.lhs)
    }

    fn elements(&self) -> Elements {
        Elements(Element::of(self.lhs.dtype), Element::of(self.rhs.dtype))
    }

    fn acc(&self) -> Element {
        Element::of(self.mma.operands.acc_dtype)
    }

    fn is_scaled(&self) -> bool {
        self.mma.scale_dtype.is_some()
    }

    /// One block with 64 rows multiplies each half of N into its own half of the lanes.
    fn lane_groups(&self) -> u64 {
        if self.lhs.shape[0] == 64 && !self.mma.collective { 2 } else { 1 }
    }

    /// The rhs's columns for each lane group.
    fn group_columns(&self) -> u64 {
        self.rhs.shape[1] / self.lane_groups()
    }

    fn rhs_swizzle_fits_group(&self, swizzle: u32) -> bool {
        self.lane_groups() == 1 || self.rhs.elements(swizzle) <= self.group_columns()
    }

    /// The layout that an lhs in TMEM must have.
    fn packed_lhs_layout(&self) -> Result<TmemLayout, TmemRefError> {
        TmemLayout::infer(&self.lhs.shape, self.lhs.dtype, Some(true), self.mma.collective)
    }

    fn declared_swizzles(&self) -> Result<Swizzles, E> {
        let tiles = |operand: Operand, swizzle| {
            (Sizes(operand.tile(swizzle)), Sizes(operand.core_tile(swizzle)))
        };
        let lhs_swizzle = self.shared_lhs().and_then(|lhs| lhs.swizzle);
        if let Some(swizzle) = lhs_swizzle {
            let (tile, expected) = tiles(self.lhs, swizzle);
            require!(tile == expected, E::Tcgen05LhsTile { tile, expected });
        } else {
            require!(!self.lhs.transposed, E::Tcgen05BareTranspose { side: "LHS" });
        }
        let bare_transpose = self.rhs.swizzle.is_none() && self.rhs.transposed;
        require!(!bare_transpose, E::Tcgen05BareTranspose { side: "RHS" });
        let rhs = self.rhs.swizzle.ok_or(E::BareRhs)?;
        let (tile, expected) = tiles(self.rhs, rhs);
        require!(tile == expected, E::Tcgen05RhsTile { tile, expected });
        if let Some(lhs) = lhs_swizzle {
            require!(lhs == rhs, E::Tcgen05Swizzles { lhs, rhs });
        }
        require!(!(self.is_scaled() && self.mma.scale_transpose), E::TmemTranspose);
        Ok(Swizzles { lhs: lhs_swizzle, rhs })
    }

    fn inferred_swizzles(&self) -> Result<Swizzles, E> {
        let (Elements(lhs, rhs), acc) = (self.elements(), self.acc());
        for element in [lhs, rhs] {
            let known = element.accumulators().is_some() || element == Element::F4;
            require!(known, E::VerifierElement { element });
        }
        require!(acc.is_accumulator(), E::VerifierAccumulator { acc });
        require!(lhs.multiplies_with(rhs), E::VerifierMixed { lhs, rhs });
        if let Some(scale) = self.mma.scale_dtype.map(Element::of) {
            require!(matches!(scale, Element::E8M0 | Element::E4M3), E::VerifierScale { scale });
        }

        self.rhs.check_tileable()?;
        let expected_layout = match self.lhs_layout {
            Some(_) => Some(self.packed_lhs_layout()?),
            None => self.lhs.check_tileable().map(|()| None)?,
        };
        require!(
            !(self.is_scaled() && self.mma.scale_transpose),
            E::ScaleLayout { shape: Sizes([self.mma.scale_columns(), 128]) }
        );
        require!(self.lhs_layout == expected_layout, E::ConflictingLayouts);

        let widest = |fits: &dyn Fn(u32) -> bool| {
            SWIZZLES.into_iter().find(|&swizzle| fits(swizzle)).ok_or(E::NoLayouts)
        };
        Ok(Swizzles {
            lhs: self.shared_lhs().map(|lhs| widest(&|bytes| lhs.admits(bytes))).transpose()?,
            rhs: widest(&|bytes| self.rhs.admits(bytes) && self.rhs_swizzle_fits_group(bytes))?,
        })
    }

    fn check_lhs(&self, swizzles: Swizzles) -> Result<(), E> {
        let (Elements(lhs, rhs), [m, k]) = (self.elements(), self.lhs.shape);
        if let Some(layout) = self.lhs_layout {
            require!(!(self.is_scaled() && self.mma.sparse), E::TmemLhsScaledSparse);
            require!(m == 128, E::TmemLhsRows { m });
            let expected = self.packed_lhs_layout()?;
            require!(layout == expected, E::TmemLhsLayout { expected, layout });
        } else {
            require!(swizzles.lhs.is_some(), E::Tcgen05BareLhs { m, k, element: lhs });
        }
        require!(lhs.multiplies_with(rhs), E::Tcgen05Mixed { lhs, rhs });
        Ok(())
    }

    fn check_half_height(&self, swizzle: u32) -> Result<(), E> {
        if self.lhs.shape[0] == 64 {
            require!(!self.is_scaled() || self.mma.collective, E::ScaledRows);
            require!(!self.mma.sparse, E::SparseRows);
            require!(self.rhs_swizzle_fits_group(swizzle), E::SwizzleSpansGroups { swizzle });
        }
        Ok(())
    }

    fn check_types(&self) -> Result<(), E> {
        let (elements @ Elements(element, _), acc) = (self.elements(), self.acc());
        if element == Element::F4 {
            require!(self.is_scaled(), E::NeedsScales { element });
        } else {
            require!(!(element == Element::F32 && self.mma.sparse), E::SparseF32);
            let allowed = element.accumulators().ok_or(E::ElementType { element })?;
            require!(!self.is_scaled() || element.is_f8(), E::TakesNoScales { element });
            require!(
                element != Element::I8 || allowed.contains(acc),
                E::IntegerAccumulator { acc }
            );
            require!(allowed.contains(acc), E::Tcgen05Accumulator { elements, allowed, acc });
        }
        require!(!self.is_scaled() || acc == Element::F32, E::ScaledAccumulator { elements, acc });
        Ok(())
    }

    fn check_columns(&self) -> Result<(), E> {
        let [k, n] = self.rhs.shape;
        if self.is_scaled() {
            let scales = self.mma.scale_columns();
            check_sizes("lhs's scales", [128, scales])?;
            require!(k.is_multiple_of(scales), E::UnevenScales { k, scales });
        }
        let (collective, integer) = (self.mma.collective, self.acc() == Element::I32);
        let multiple = 8 << u32::from(collective) << u32::from(integer);
        require!(
            self.group_columns().is_multiple_of(multiple),
            E::Tcgen05Columns {
                blocks: 1 + u32::from(collective),
                integer: if integer { " integer" } else { "" },
                groups: if self.lane_groups() > 1 { " with 2 lane groups" } else { "" },
                multiple,
                n,
            }
        );
        require!(!self.mma.sparse || n.is_multiple_of(16), E::SparseColumns { n });
        require!(n <= 256 || n.is_power_of_two(), E::UnevenColumns { n });
        require!(!collective || n <= 128, E::CollectiveColumns);
        require!(n <= 512, E::TooManyColumns);
        Ok(())
    }

    fn check_depth(&self, swizzles: Swizzles) -> Result<(), E> {
        let (k, sparse) = (self.rhs.shape[0], u32::from(self.mma.sparse));
        let widest = (swizzles.lhs.unwrap_or(swizzles.rhs) << sparse).max(swizzles.rhs);
        let block = if self.is_scaled() { k / self.mma.scale_columns() } else { 0 };
        let multiple = self.lhs.elements(widest).max(64 * u64::from(sparse)).max(4 * block);
        require!(k.is_multiple_of(multiple), E::Depth { multiple, k });

        let Some(scale) = self.mma.scale_dtype.map(Element::of) else { return Ok(()) };
        let (blocks, names): (&[u64], _) = match (self.elements().0.is_f8(), scale) {
            (true, Element::E8M0) => (&[32], ["32", "64"]),
            (false, Element::E8M0) => (&[16, 32], ["16 or 32", "32 or 64"]),
            (false, Element::E4M3) => (&[16], ["16", "32"]),
            (true, _) => return Err(E::ScaleType { expected: "f8e8m0fnu", scale }),
            (false, _) => return Err(E::ScaleType { expected: "f8e8m0fnu or f8e4m3fn", scale }),
        };
        require!(
            blocks.iter().any(|dense| dense << sparse == block),
            E::ScaleBlock { expected: names[sparse as usize], block }
        );
        Ok(())
    }

    fn check_instructions(&self, swizzle: u32) -> Result<(), E> {
        let (size, width) = (self.group_columns().min(256), self.rhs.elements(swizzle));
        let whole_tiles = self.rhs.transposed || size.is_multiple_of(width);
        require!(whole_tiles, E::InstructionSplitsTile { size, width });
        let element = self.elements().0;
        if element == Element::F4 {
            require!(!self.lhs.transposed, E::F4Transpose { order: "A is M" });
            require!(self.rhs.transposed, E::F4Transpose { order: "B is N" });
        }
        require!(!(self.mma.sparse && self.rhs.transposed && swizzle == 32), E::SparseSwizzle);
        require!(element != Element::F32, E::Tf32);
        Ok(())
    }
}

impl Check for Tcgen05Mma {
    type Error = E;

    fn check(&self, target: Target) -> Result<(), E> {
        self.swizzles(target).map(drop)
    }

    fn repairs(&self, target: Target, error: &E) -> Vec<Tcgen05Mma> {
        mending(repair::candidates(self, error), target, error)
    }
}
