//! The changes that may mend each rule of an MMA.

use super::operand::SWIZZLES;
use super::{MemorySpace, MmaError as E, PtxForm, Tcgen05Mma};
use crate::config::nearest::{MAX_SIZE, sizes_near, varied};
use crate::config::tmem_ref::TmemRefError;
use tilesim_isa::number::{Dtype, Float};

/// Variants of an MMA that differ in one respect, nearest first.
type Change = fn(&Tcgen05Mma) -> Vec<Tcgen05Mma>;

/// A group of candidates for each change that bears on `error`. They are not yet checked.
pub(super) fn candidates(mma: &Tcgen05Mma, error: &E) -> impl Iterator<Item = Vec<Tcgen05Mma>> {
    changes(error).iter().map(|change| change(mma))
}

fn changes(error: &E) -> &'static [Change] {
    match error {
        E::WgmmaTarget { .. } | E::Tcgen05Target { .. } | E::PtxK96 { .. } => &[],
        E::Tcgen05Integers { .. } => &[floats],
        E::PtxFields => &[without_jax_fields],
        E::PtxSwizzle => &[swizzles],
        E::PtxInstruction { .. } => {
            &[rows, columns, depth, transposes, elements, accumulators, scales]
        }
        E::PtxOption { .. } => &[fewer_options],
        E::Tmem(TmemRefError::Rows { .. }) => &[own_shapes, rows, lhs_in_smem, untransposed_tmem],
        E::Tmem(TmemRefError::PartialTile { .. }) | E::UnevenScales { .. } => &[depth, scales],
        E::Tmem(TmemRefError::ElementWidth { .. }) => &[accumulators, elements],
        E::Tmem(_) => &[own_shapes, columns, depth, scales, lhs_in_smem, smallest],
        E::Size { .. } => &[own_shapes, default_tiles, rows, columns, depth, scales],
        E::SmemCapacity { .. } => &[depth, columns, rows, smallest],
        E::WgmmaShapes { .. }
        | E::LhsRows { .. }
        | E::RhsColumns { .. }
        | E::Contraction { .. } => &[own_shapes, columns, depth],
        E::PartialTile { .. } | E::NoTiling { .. } | E::NoLayouts => {
            &[own_shapes, default_tiles, swizzles, depth, columns, rows, whole_tiles]
        }
        E::TileWidth { .. }
        | E::WgmmaLhsTile { .. }
        | E::WgmmaRhsTile
        | E::TileRows { .. }
        | E::LargeTiles { .. }
        | E::Tcgen05LhsTile { .. }
        | E::Tcgen05RhsTile { .. } => &[default_tiles],
        E::Swizzle { .. }
        | E::BareRhs
        | E::WgmmaBareTranspose { .. }
        | E::WgmmaBareLhs
        | E::WgmmaSwizzles
        | E::Tcgen05BareTranspose { .. }
        | E::Tcgen05BareLhs { .. }
        | E::Tcgen05Swizzles { .. } => &[swizzles],
        E::RegisterSwizzle => &[swizzles, whole_tiles, lhs_in_smem],
        E::SparseSwizzle | E::InstructionSplitsTile { .. } => &[swizzles, transposes],
        E::SwizzleSpansGroups { .. } => &[swizzles, columns, rows],
        E::VerifierElement { .. }
        | E::ElementType { .. }
        | E::WgmmaMixed { .. }
        | E::VerifierMixed { .. }
        | E::Tcgen05Mixed { .. }
        | E::SparseF32
        | E::Tf32 => &[elements],
        E::RegisterElement { .. } | E::RegisterUnsigned => &[elements, lhs_in_smem],
        E::VerifierAccumulator { .. }
        | E::UnsignedAccumulator { .. }
        | E::IntegersIntoFloats { .. }
        | E::WgmmaAccumulator { .. }
        | E::IntegerAccumulator { .. }
        | E::Tcgen05Accumulator { .. }
        | E::ScaledAccumulator { .. } => &[accumulators],
        E::Depth { .. } | E::RegisterTiles { .. } | E::RegisterCast { .. } => &[depth, swizzles],
        E::AccumulatorTiles { .. } => &[rows, columns, whole_instructions],
        E::VerifierRows { .. } | E::ScaledRows | E::SparseRows => &[rows],
        E::TmemLhsRows { .. } => &[rows, lhs_in_smem],
        E::AccumulatorLayout { .. }
        | E::WgmmaColumns { .. }
        | E::Tcgen05Columns { .. }
        | E::SparseColumns { .. }
        | E::UnevenColumns { .. }
        | E::CollectiveColumns
        | E::TooManyColumns => &[columns],
        E::WgmmaTranspose | E::F4Transpose { .. } => &[transposes],
        E::WgmmaLhsSpace | E::Tcgen05LhsSpace | E::TmemLhsScaledSparse => &[lhs_in_smem],
        E::AccumulatorSpace => &[accumulator_in_tmem],
        E::TmemTranspose | E::ScaleLayout { .. } => &[lhs_in_smem, untransposed_tmem],
        E::ConflictingLayouts | E::TmemLhsLayout { .. } => &[packed_lhs],
        E::VerifierScale { .. }
        | E::NeedsScales { .. }
        | E::TakesNoScales { .. }
        | E::ScaleType { .. }
        | E::ScaleBlock { .. } => &[scales],
    }
}

fn changed(mma: &Tcgen05Mma, change: fn(&mut Tcgen05Mma)) -> Vec<Tcgen05Mma> {
    varied(mma, [()], |mma, ()| change(mma))
}

fn rows(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    let sizes = sizes_near(mma.operands.m).into_iter().filter(|m| m.is_multiple_of(64));
    varied(mma, sizes, |mma, m| mma.operands.m = m)
}

fn columns(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    varied(mma, sizes_near(mma.operands.n), |mma, n| mma.operands.n = n)
}

fn depth(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    varied(mma, sizes_near(mma.operands.k), |mma, k| mma.operands.k = k)
}

fn whole_instructions(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    rows(mma).first().map(columns).unwrap_or_default()
}

/// Rounds every size up to the default tiles, for when several of them are at fault.
fn whole_tiles(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    let mut variants = swizzles(mma);
    for Tcgen05Mma { operands, sparse, collective, .. } in &mut variants {
        let bits = operands.rhs_dtype.bits();
        let width = operands.rhs_swizzle.and_then(|bytes| (8 * bytes).checked_div(bits));
        let width = u64::from(width.unwrap_or(0).max(8));
        let round = |size: u64, step| size.clamp(1, MAX_SIZE).next_multiple_of(step);
        operands.m = round(operands.m, if operands.lhs_transpose { width.max(64) } else { 64 });
        let columns = if operands.rhs_transpose { 8 } else { width };
        operands.n = round(operands.n, columns << u32::from(*collective));
        operands.k = round(operands.k, width << u32::from(*sparse));
    }
    variants
}

/// Shrinks every size, for when no one of them can make room.
fn smallest(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    varied(mma, [256, 128], |Tcgen05Mma { operands, .. }, most| {
        (operands.m, operands.n) = (operands.m.min(128), operands.n.min(most));
        operands.k = operands.k.min(most);
    })
}

fn own_shapes(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    changed(mma, |mma| (mma.operands.acc_shape, mma.operands.rhs_k) = (None, None))
}

fn default_tiles(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    changed(mma, |mma| (mma.operands.lhs_tiling, mma.operands.rhs_tiling) = (None, None))
}

fn swizzles(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    let mut swizzles = SWIZZLES.map(Some);
    let declared = [mma.operands.lhs_swizzle, mma.operands.rhs_swizzle];
    swizzles.sort_by_key(|swizzle| !declared.contains(swizzle));
    varied(mma, swizzles, |Tcgen05Mma { operands, .. }, swizzle| {
        (operands.rhs_swizzle, operands.rhs_tiling) = (swizzle, None);
        if operands.lhs_memory_space == MemorySpace::Smem {
            (operands.lhs_swizzle, operands.lhs_tiling) = (swizzle, None);
        }
    })
}

fn transposes(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    varied(mma, [true, false], |Tcgen05Mma { operands, .. }, rhs| {
        (operands.lhs_transpose, operands.rhs_transpose) = (false, rhs);
    })
}

fn elements(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    let (lhs, rhs) = (mma.operands.lhs_dtype, mma.operands.rhs_dtype);
    let mut common = [Float::Bf16, Float::F16, Float::E4m3].map(Dtype::Float).to_vec();
    common.insert(if matches!(lhs, Dtype::Float(_)) { 3 } else { 0 }, Dtype::Int(8));
    common.retain(|dtype| ![lhs, rhs].contains(dtype));
    varied(mma, [lhs, rhs].into_iter().chain(common), |Tcgen05Mma { operands, .. }, dtype| {
        (operands.lhs_dtype, operands.rhs_dtype) = (dtype, dtype);
    })
}

fn accumulators(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    varied(mma, [Dtype::Float(Float::F32), Dtype::Int(32)], |mma, acc| mma.operands.acc_dtype = acc)
}

fn scales(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    let legal = [(Float::E8m0, 32), (Float::E8m0, 16), (Float::E4m3, 16)];
    let mut legal =
        legal.map(|(format, block)| (Some(Dtype::Float(format)), block << u32::from(mma.sparse)));
    legal.sort_by_key(|&(dtype, block)| (dtype != mma.scale_dtype, block != mma.scale_block));
    let unscaled = (None, mma.scale_block);
    varied(mma, legal.into_iter().chain([unscaled]), |mma, (dtype, block)| {
        (mma.scale_dtype, mma.scale_block) = (dtype, block);
    })
}

fn lhs_in_smem(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    changed(mma, |Tcgen05Mma { operands, .. }| {
        if operands.lhs_memory_space != MemorySpace::Smem {
            operands.lhs_memory_space = MemorySpace::Smem;
            operands.lhs_swizzle = operands.rhs_swizzle;
        }
    })
}

fn accumulator_in_tmem(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    changed(mma, |mma| mma.acc_memory_space = MemorySpace::Tmem)
}

fn untransposed_tmem(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    changed(mma, |mma| {
        mma.scale_transpose = false;
        mma.operands.lhs_transpose &= mma.operands.lhs_memory_space != MemorySpace::Tmem;
    })
}

fn packed_lhs(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    changed(mma, |mma| mma.lhs_packed = true)
}

fn floats(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    changed(mma, |Tcgen05Mma { operands, .. }| {
        (operands.lhs_dtype, operands.rhs_dtype) =
            (Dtype::Float(Float::E4m3), Dtype::Float(Float::E4m3));
        operands.acc_dtype = Dtype::Float(Float::F32);
    })
}

fn without_jax_fields(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    changed(mma, |mma| {
        let operands = &mut mma.operands;
        (operands.lhs_tiling, operands.rhs_tiling, operands.acc_shape, operands.rhs_k) =
            (None, None, None, None);
        if operands.lhs_memory_space == MemorySpace::Registers {
            operands.lhs_memory_space = MemorySpace::Smem;
        }
        (mma.acc_memory_space, mma.lhs_packed, mma.scale_transpose) =
            (MemorySpace::Tmem, true, false);
    })
}

/// Without one option, or else with none but those that decide the shape.
fn fewer_options(mma: &Tcgen05Mma) -> Vec<Tcgen05Mma> {
    let changes: [fn(&mut PtxForm); 6] = [
        |form| form.zero_column_mask = None,
        |form| form.ashift = false,
        |form| (form.lhs_shifts, form.ashift) = (0, false),
        |form| form.scale_input_d = 0,
        |form| form.disabled_lanes.clear(),
        |form| {
            *form = PtxForm {
                weight_stationary: form.weight_stationary,
                k96: form.k96,
                ..PtxForm::default()
            }
        },
    ];
    varied(mma, changes, |mma, change| mma.ptx.iter_mut().for_each(change))
}
