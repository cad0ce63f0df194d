//! The instructions that a `tcgen05_mma` splits into, and the tensor memory that they take.

use super::{MemorySpace, Tcgen05Mma, Wgmma};
use tilesim_isa::gpu::tcgen05::{
    Band, InstructionDescriptor, Kind, TMEM_COLUMNS, Variant, accumulator_bands, parts_of_b,
};
use tilesim_isa::mma::{Accumulator, Arithmetic, Element, Scaling, Unit};
use tilesim_isa::number::{Dtype, Float};

/// The widest instruction.
pub(crate) const MAX_N: usize = 256;

pub(crate) struct Plan {
    pub variant: Variant,
    /// That of the first instruction.
    pub shape: InstructionDescriptor,
    pub blocks: usize,
    /// Of each block.
    pub rows: usize,
    pub n: usize,
    pub steps: usize,
    /// The elements of A in one step.
    pub depth: usize,
    pub lhs_column: Option<usize>,
    /// For A and B: the first column, and the columns that each four scales take.
    pub scale_columns: [(usize, usize); 2],
    pub metadata_column: usize,
    pub columns: usize,
}

impl Plan {
    pub fn new(op: &Tcgen05Mma, arithmetic: Arithmetic) -> Result<Plan, String> {
        let (scaling, form) = (scaling(op, arithmetic)?, op.ptx.clone().unwrap_or_default());
        let variant = Variant {
            kind: Kind::of(arithmetic.a, scaling),
            paired: op.collective,
            sparse: op.sparse,
            weight_stationary: form.weight_stationary,
        };
        let [rows, n, k] = [op.operands.m, op.operands.n, op.operands.k].map(|size| size as usize);
        let (blocks, is_packed) =
            (1 + usize::from(op.collective), scaling.is_some_and(Scaling::is_packed));
        if form.k96 && !is_packed {
            return Err("only fp4 with scales can have K = 96".into());
        }
        let depth = if form.k96 { 96 } else { arithmetic.a.depth() << u32::from(is_packed) };
        let k_step = depth << u32::from(op.sparse);
        let n_fits = n > 0
            && n.is_multiple_of(8 * blocks)
            && (n <= MAX_N
                || (n == 2 * MAX_N && blocks == 1 && scaling.is_none() && op.ptx.is_none()));
        let rows_fit = match rows {
            32 => form.weight_stationary && !op.collective,
            64 => scaling.is_none() || op.collective,
            _ => rows == 128,
        };
        if !rows_fit || !n_fits || k == 0 || !k.is_multiple_of(k_step) {
            return Err(format!("{rows} x {n} x {k} does not split into this kind's instructions"));
        }
        if scaling.is_some() && op.operands.acc_dtype != Dtype::Float(Float::F32) {
            return Err("a block-scaled MMA accumulates in float32".into());
        }
        let shape = InstructionDescriptor {
            arithmetic,
            scaling,
            m: (rows * blocks) as u32,
            n: n.min(MAX_N) as u32,
            negate: [false; 2],
            transpose: [op.operands.lhs_transpose, !op.operands.rhs_transpose],
            first_scale: [0; 2],
            selector: 0,
            is_k96: form.k96,
            max_shift: 0,
        };
        let (steps, bands) = (k / k_step, accumulator_bands(shape.m, variant));
        let is_side_by_side = bands.iter().any(|band| band.beside_first_half);
        let mut end = if is_side_by_side { n } else { n / parts_of_b(bands) };
        let mut take = |count: usize| {
            let start = end;
            end += count;
            start
        };
        let lhs_column = (op.operands.lhs_memory_space == MemorySpace::Tmem)
            .then(|| take(steps * shape.depth_bytes() as usize / 4));
        let scale_words = (steps * shape.scale_count() as usize).div_ceil(4);
        let scale_columns =
            [4, 4 * n.div_ceil(128)].map(|per_word| (take(scale_words * per_word), per_word));
        let metadata_columns =
            if arithmetic.a.bytes() > 1 { steps.next_multiple_of(2) } else { 2 * steps };
        let metadata_column = take(if op.sparse { metadata_columns } else { 0 });
        if end > TMEM_COLUMNS as usize {
            return Err(format!(
                "the operands take {end} columns of tensor memory, which has {TMEM_COLUMNS}"
            ));
        }
        Ok(Plan {
            variant,
            shape,
            blocks,
            rows,
            n,
            steps,
            depth,
            lhs_column,
            scale_columns,
            metadata_column,
            columns: end,
        })
    }

    pub fn bands(&self) -> &'static [Band] {
        accumulator_bands(self.shape.m, self.variant)
    }
}

fn scaling(op: &Tcgen05Mma, arithmetic: Arithmetic) -> Result<Option<Scaling>, String> {
    let Some(dtype) = op.scale_dtype else { return Ok(None) };
    let is_fp4 = Scaling::Nvf4.accepts(arithmetic.a, arithmetic.b);
    // JAX sees only how many scales there are.
    let count = op.operands.k.checked_div(op.scale_block).unwrap_or(0);
    let block = op.operands.k.checked_div(count).unwrap_or(0);
    match (dtype, block >> u32::from(op.sparse), is_fp4) {
        (Dtype::Float(Float::E8m0), 32, false)
            if Scaling::Mxf8f6f4.accepts(arithmetic.a, arithmetic.b) =>
        {
            Ok(Some(Scaling::Mxf8f6f4))
        }
        (Dtype::Float(Float::E8m0), 32, true) => Ok(Some(Scaling::Mxf4Block32)),
        (Dtype::Float(Float::E8m0), 16, true) => Ok(Some(Scaling::Mxf4Block16)),
        (Dtype::Float(Float::E4m3), 16, true) => Ok(Some(Scaling::Nvf4)),
        _ => Err(format!(
            "these operands cannot have a {dtype} scale for each {} elements",
            op.scale_block
        )),
    }
}

impl Wgmma {
    pub(crate) fn arithmetic(&self, unit: Unit) -> Result<Arithmetic, String> {
        let element = |dtype| match dtype {
            Dtype::Float(Float::F32) => Some(Element::Tf32),
            Dtype::Float(format) => Some(Element::Float(format)),
            Dtype::Int(8) => Some(Element::S8),
            Dtype::Uint(8) => Some(Element::U8),
            _ => None,
        };
        let d = match self.acc_dtype {
            Dtype::Float(Float::F32) => Some(Accumulator::F32),
            Dtype::Float(Float::F16) => Some(Accumulator::F16),
            Dtype::Int(32) | Dtype::Uint(32) => Some(Accumulator::S32),
            _ => None,
        };
        let arithmetic = || {
            Some(Arithmetic {
                unit,
                a: element(self.lhs_dtype)?,
                b: element(self.rhs_dtype)?,
                d: d?,
                saturate: false,
            })
        };
        match arithmetic().filter(Arithmetic::is_legal) {
            Some(arithmetic) => Ok(arithmetic),
            None => Err(format!(
                "the tensor core cannot multiply {} by {} into {}",
                self.lhs_dtype, self.rhs_dtype, self.acc_dtype
            )),
        }
    }
}
