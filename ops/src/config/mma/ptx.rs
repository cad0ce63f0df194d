//! A `tcgen05_mma` under the rules of PTX, which has more forms than JAX emits.

use serde::{Deserialize, Serialize};

use super::plan::Plan;
use super::{MemorySpace, MmaError as E, Swizzles, Tcgen05Mma};
use crate::config::rule_table::require;
use tilesim_isa::feature::Feature;
use tilesim_isa::gpu::descriptor::BadDescriptor;
use tilesim_isa::gpu::tcgen05::{ColumnMask, InstructionDescriptor, Kind, TMEM_LANES};
use tilesim_isa::mma::{Element, Unit};
use tilesim_isa::target::Gpu;

/// No deeper operands fit on a chip.
const MAX_SIZE: u64 = 1 << 16;
const MAX_LHS_SHIFTS: u32 = 4;

/// The forms of `tcgen05.mma` that JAX does not emit. The default has none of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PtxForm {
    /// `.ws`, which can also have 32 rows.
    pub weight_stationary: bool,
    /// The `zero-column-mask-desc` of `.ws`.
    pub zero_column_mask: Option<u64>,
    /// Each instruction takes 96 elements of `k`.
    pub k96: bool,
    /// How often an lhs in TMEM is shifted by a row, and its product added again. At most 4.
    pub lhs_shifts: u32,
    /// Shifts with `.ashift`, and not with `tcgen05.shift`.
    pub ashift: bool,
    /// The accumulator is first divided by two to this power.
    pub scale_input_d: u8,
    /// The lanes of TMEM that keep their values. The second block's count from 128.
    pub disabled_lanes: Vec<u32>,
}

impl PtxForm {
    /// By how many columns the zero-column mask shifts the rhs.
    pub fn rhs_shift(&self) -> u64 {
        self.zero_column_mask.map_or(0, |bits| bits >> 56 & 0x3f)
    }

    pub(super) fn check(
        &self,
        mma: &Tcgen05Mma,
        gpu: &Gpu,
        target: &'static str,
    ) -> Result<Swizzles, E> {
        let operands = &mma.operands;
        let is_for_jax =
            operands.lhs_tiling.or(operands.rhs_tiling).or(operands.acc_shape).is_some()
                || operands.rhs_k.is_some()
                || operands.lhs_memory_space == MemorySpace::Registers
                || mma.acc_memory_space != MemorySpace::Tmem
                || !mma.lhs_packed
                || mma.scale_transpose;
        require!(!is_for_jax, E::PtxFields);
        let known = |swizzle: Option<u32>| {
            swizzle.filter(|bytes| matches!(bytes, 16 | 32 | 64 | 128)).ok_or(E::PtxSwizzle)
        };
        let in_smem = operands.lhs_memory_space == MemorySpace::Smem;
        let lhs = in_smem.then(|| known(operands.lhs_swizzle)).transpose()?;
        let swizzles = Swizzles { lhs, rhs: known(operands.rhs_swizzle)? };

        let plan = plan(mma).map_err(|why| E::PtxInstruction { why })?;
        require!(!self.k96 || gpu.features.has(Feature::Tcgen05K96), E::PtxK96 { target });
        let lhs = lhs
            .map(|swizzle| (swizzle, operands.lhs_transpose, [plan.rows, plan.steps * plan.depth]));
        let columns = plan.n / plan.blocks + self.rhs_shift() as usize;
        let rhs = (swizzles.rhs, !operands.rhs_transpose, [columns, operands.k as usize]);
        let (element, mut bytes) = (plan.shape.arithmetic.a, 0);
        for (swizzle, is_mn_major, [lines, depth]) in lhs.into_iter().chain([rhs]) {
            let needs_128 = self.k96 || (is_mn_major && element == Element::Tf32);
            require!(!needs_128 || swizzle == 128, E::PtxSwizzle);
            let [rows, columns] = if is_mn_major { [depth, lines] } else { [lines, depth] };
            let row_bytes = (columns * element.bytes()) >> u32::from(plan.shape.is_packed());
            let tiles = rows.next_multiple_of(8) * row_bytes.next_multiple_of(swizzle as usize);
            bytes += tiles.next_multiple_of(1024) as u64;
        }
        // The address of tensor memory and an mbarrier follow the operands.
        let (bytes, limit) = (bytes + 16, gpu.smem_bytes_per_block);
        require!(bytes <= limit.into(), E::SmemCapacity { bytes, limit });
        self.check_options(&plan).map_err(|why| E::PtxOption { why })?;
        Ok(swizzles)
    }

    fn check_options(&self, plan: &Plan) -> Result<(), String> {
        let (kind, ws) = (plan.variant.kind, self.weight_stationary);
        if let Some(bits) = self.zero_column_mask {
            require!(ws, "`zero_column_mask` needs `weight_stationary`");
            ColumnMask::decode(bits, plan.shape.m).map_err(describe)?;
        }
        let may_shift = plan.lhs_column.is_some() && plan.rows == 128 && !self.k96;
        require!(
            self.lhs_shifts == 0 || (may_shift && self.lhs_shifts <= MAX_LHS_SHIFTS),
            "`lhs_shifts` is at most 4, and needs an lhs of 128 rows in TMEM, and no `k96`"
        );
        let is_plain = !ws && !kind.is_scaled();
        require!(
            !self.ashift || (is_plain && self.lhs_shifts > 0),
            "`ashift` needs `lhs_shifts`, and neither scales nor `weight_stationary`"
        );
        let may_scale = !ws && matches!(kind, Kind::F16 | Kind::Tf32) && self.scale_input_d <= 15;
        require!(
            self.scale_input_d == 0 || may_scale,
            "`scale_input_d` is at most 15, and needs floats of 16 or 32 bits, and no `weight_stationary`"
        );
        let lanes = TMEM_LANES * plan.blocks as u32;
        require!(
            self.disabled_lanes.iter().all(|&lane| is_plain && lane < lanes),
            "`disabled_lanes` has 128 lanes for each block, and needs neither scales nor `weight_stationary`"
        );
        Ok(())
    }
}

/// Its instructions, if the chip has them.
fn plan(mma: &Tcgen05Mma) -> Result<Plan, String> {
    let operands = &mma.operands;
    require!(operands.k <= MAX_SIZE, format!("k = {} fits on no chip", operands.k));
    let has_whole_blocks = mma.scale_dtype.is_none() || operands.k.is_multiple_of(mma.scale_block);
    require!(has_whole_blocks, "`scale_block` does not divide k");
    let plan = Plan::new(mma, operands.arithmetic(Unit::Tcgen05)?)?;
    require!(
        plan.lhs_column.is_none() || !operands.lhs_transpose,
        "an lhs in TMEM cannot be transposed"
    );
    let bits = plan.shape.encode(plan.variant).ok_or("no instruction has these types")?;
    InstructionDescriptor::decode(bits, plan.variant).map_err(describe)?;
    Ok(plan)
}

fn describe(bad: BadDescriptor) -> String {
    match bad {
        BadDescriptor::Invalid(why) => why,
        BadDescriptor::Reserved { descriptor, .. } => format!("{descriptor} sets reserved bits"),
        BadDescriptor::Unsupported(what) => what.to_owned(),
    }
}
