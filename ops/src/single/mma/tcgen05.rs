//! The program of a `tcgen05_mma`: fill both memories, issue the instructions, read the result.

use crate::config::mma::{MemorySpace, Tcgen05Mma};
use ndarray::{Array2, Array3, ArrayView2, Axis, s};
use tilesim_isa::gpu::Special;
use tilesim_isa::gpu::tcgen05::{
    Band, InstructionDescriptor, Kind, Lhs, Mma, TMEM_COLUMNS, TMEM_LANES, Tcgen05Op, Variant,
    accumulator_bands, metadata_halves, scale_cell,
};
use tilesim_isa::gpu::wgmma::Descriptor;
use tilesim_isa::mma::{Arithmetic, Element, Scaling};
use tilesim_isa::number::{Dtype, Float};
use tilesim_isa::target::Gpu;

use super::stored::{Packing, Stored, swizzle_of};
use super::{MmaInputs, Outcome, matrix, unfit, words};
use crate::single::script_tmem::TmemAllocation;
use crate::single::{Script, Tensor};

/// The widest instruction.
const MAX_N: usize = 256;
/// The columns of tensor memory that one instruction's A takes.
const LHS_COLUMNS: usize = 8;

/// The instructions of an operation, and where in tensor memory their operands start.
struct Plan {
    variant: Variant,
    arithmetic: Arithmetic,
    scaling: Option<Scaling>,
    blocks: usize,
    /// Of each block.
    rows: usize,
    n: usize,
    steps: usize,
    /// The elements of A in one step.
    depth: usize,
    lhs_column: Option<usize>,
    /// For A and B: the first column, and the columns that each four scales take.
    scale_columns: [(usize, usize); 2],
    metadata_column: usize,
    columns: usize,
}

pub(super) fn run(
    op: &Tcgen05Mma,
    arithmetic: Arithmetic,
    chip: &'static Gpu,
    inputs: &MmaInputs,
) -> Outcome<Tensor> {
    let plan = Plan::new(op, arithmetic)?;
    let (lhs, rhs) = (matrix(&inputs.lhs), matrix(&inputs.rhs));
    let (mut images, mut stored) = (Vec::new(), None);
    let mut tmem = Array3::zeros((plan.blocks, TMEM_LANES as usize, plan.columns));
    for block in 0..plan.blocks {
        let (rows, half) = (block * plan.rows..(block + 1) * plan.rows, plan.n / plan.blocks);
        let (own_lhs, own_rhs) =
            (lhs.slice(s![rows, ..]), rhs.slice(s![.., block * half..(block + 1) * half]));
        let (mut image, operands) = (Vec::new(), &op.operands);
        let (lhs_swizzle, rhs_swizzle) =
            (swizzle_of(super::stored_lhs_swizzle(operands))?, swizzle_of(operands.rhs_swizzle)?);
        let b = Stored::append(
            &mut image,
            own_rhs.t(),
            operands.rhs_transpose,
            rhs_swizzle,
            plan.packing(operands.rhs_dtype),
        );
        let in_smem = plan.lhs_column.is_none();
        let a = in_smem.then(|| {
            Stored::append(
                &mut image,
                own_lhs,
                !operands.lhs_transpose,
                lhs_swizzle,
                plan.packing(operands.lhs_dtype),
            )
        });
        images.extend(image);
        stored = Some((a, b));
    }
    plan.fill_tmem(&mut tmem, inputs, lhs.view());
    let Some((a, b)) = stored else { return unfit("there are no blocks") };

    let image_bytes = u32::try_from(images.len() / plan.blocks).unwrap_or(u32::MAX / 2);
    let mut script = Script::new(chip, plan.blocks as u32, TMEM_LANES, image_bytes + 4);
    let allocation = script.allocate_tmem(plan.columns as u64, plan.variant.paired, image_bytes);
    script.fill_shared(images);
    let registers = script.load_words("tensor memory", &Vec::from_iter(tmem));
    script.store_tmem(&allocation, 0, &registers);
    let instructions =
        plan.instructions(&mut script, op, &allocation, a.as_ref(), &b, inputs.acc.is_some())?;
    let (mbarrier, multicast) = (script.mbarrier(), Some(script.constant((1 << plan.blocks) - 1)));
    script.where_below(Special::ClusterRank, 1, |script| {
        script.in_first_thread(|script| {
            instructions.into_iter().for_each(|mma| script.tcgen05(Tcgen05Op::Mma(mma)));
            script.tcgen05(Tcgen05Op::Commit { mbarrier, multicast });
        });
    });
    script.wait();
    let registers = script.load_tmem(&allocation, 0..plan.columns as u64);
    script.free_tmem(&allocation);
    script.store_words("result", &registers);

    let cells: Vec<u32> = words(&script.run()?.pop().unwrap_or_default()).collect();
    let mut acc = Array2::zeros((plan.blocks * plan.rows, plan.n));
    plan.for_each_result(|[block, lane, column], cell| {
        acc[cell] = cells[(block * TMEM_LANES as usize + lane) * plan.columns + column].into()
    });
    Ok(Tensor::from_bits(op.operands.acc_dtype, acc.into_dyn()))
}

fn scaling(op: &Tcgen05Mma, arithmetic: Arithmetic) -> Outcome<Option<Scaling>> {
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
        _ => unfit(format!(
            "these operands cannot have a {dtype} scale for each {} elements",
            op.scale_block
        )),
    }
}

impl Plan {
    fn new(op: &Tcgen05Mma, arithmetic: Arithmetic) -> Outcome<Plan> {
        let scaling = scaling(op, arithmetic)?;
        let variant = Variant {
            kind: Kind::of(arithmetic.a, scaling),
            paired: op.collective,
            sparse: op.sparse,
        };
        let [rows, n, k] = [op.operands.m, op.operands.n, op.operands.k].map(|size| size as usize);
        let (blocks, depth) = (
            1 + usize::from(op.collective),
            arithmetic.a.depth() << u32::from(scaling.is_some_and(Scaling::is_packed)),
        );
        let k_step = depth << u32::from(op.sparse);
        let n_fits = n > 0
            && n.is_multiple_of(8 * blocks)
            && (n <= MAX_N || (n == 2 * MAX_N && blocks == 1 && scaling.is_none()));
        let half_rows_fit = rows == 64 && !op.sparse && (scaling.is_none() || op.collective);
        if !(rows == 128 || half_rows_fit) || !n_fits || k == 0 || !k.is_multiple_of(k_step) {
            return unfit(format!(
                "{rows} x {n} x {k} does not split into this kind's instructions"
            ));
        }
        if scaling.is_some() && op.operands.acc_dtype != Dtype::Float(Float::F32) {
            return unfit("a block-scaled MMA accumulates in float32");
        }
        let steps = k / k_step;
        let mut end = if op.collective && rows == 64 { n / 2 } else { n };
        let mut take = |count: usize| {
            let start = end;
            end += count;
            start
        };
        let lhs_column =
            (op.operands.lhs_memory_space == MemorySpace::Tmem).then(|| take(steps * LHS_COLUMNS));
        let scale_words = scaling.map_or(0, |scaling| (steps * scaling.scale_count()).div_ceil(4));
        let scale_columns =
            [4, 4 * n.div_ceil(128)].map(|per_word| (take(scale_words * per_word), per_word));
        let metadata_columns =
            if arithmetic.a.bytes() > 1 { steps.next_multiple_of(2) } else { 2 * steps };
        let metadata_column = take(if op.sparse { metadata_columns } else { 0 });
        if end > TMEM_COLUMNS as usize {
            return unfit(format!(
                "the operands take {end} columns of tensor memory, which has {TMEM_COLUMNS}"
            ));
        }
        Ok(Plan {
            variant,
            arithmetic,
            scaling,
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

    fn packing(&self, dtype: Dtype) -> Packing {
        Packing {
            bits: dtype.bits(),
            padded: dtype.bits() < 8 && !self.scaling.is_some_and(Scaling::is_packed),
        }
    }

    /// Calls `visit` with each lane that a row of a block's lies on, and the band that it is in.
    fn for_each_lane(&self, mut visit: impl FnMut(usize, usize, usize, &Band)) {
        for block in 0..self.blocks {
            for band in accumulator_bands((self.rows * self.blocks) as u32, self.variant.paired) {
                for offset in 0..band.rows {
                    visit(
                        block,
                        (band.lane + offset) as usize,
                        block * self.rows + (band.first_row + offset) as usize,
                        band,
                    );
                }
            }
        }
    }

    /// Pairs each `[block, lane, column]` of the accumulator with its cell of the result.
    fn for_each_result(&self, mut visit: impl FnMut([usize; 3], (usize, usize))) {
        let half = self.n / self.blocks;
        self.for_each_lane(|block, lane, row, band| {
            for column in 0..half {
                visit(
                    [block, lane, usize::from(band.beside_first_half) * half + column],
                    (row, band.b_half * half + column),
                );
            }
        });
    }

    fn fill_tmem(&self, tmem: &mut Array3<u32>, inputs: &MmaInputs, lhs: ArrayView2<u64>) {
        if let Some(acc) = inputs.acc.as_ref().map(matrix) {
            self.for_each_result(|place, cell| tmem[place] = acc[cell] as u32);
        }
        if let Some(first) = self.lhs_column {
            let is_centred = self.arithmetic.a == Element::Float(Float::E2m1)
                && !self.scaling.is_some_and(Scaling::is_packed);
            let packing = Packing { bits: 256 / self.depth as u32, padded: false };
            self.for_each_lane(|block, lane, row, _| {
                let bytes = packing.pack(
                    lhs.row(row).iter().map(|&bits| if is_centred { bits << 2 } else { bits }),
                );
                words(&bytes)
                    .enumerate()
                    .for_each(|(column, word)| tmem[[block, lane, first + column]] = word);
            });
        }
        if let Some([lhs_scale, rhs_scale]) =
            inputs.scales.as_ref().map(|scales| scales.each_ref().map(matrix))
        {
            let half = self.n / self.blocks;
            self.for_each_lane(|block, lane, row, band| {
                let mut put = |side: usize, line: usize, scales: ndarray::ArrayView1<u64>| {
                    let ((first, per_word), cell) =
                        (self.scale_columns[side], scale_cell(line as u32));
                    for (index, &scale) in
                        scales.iter().enumerate().filter(|_| cell.lane as usize == lane % 32)
                    {
                        tmem[[block, lane, first + index / 4 * per_word + cell.column as usize]] |=
                            (scale as u32) << (8 * (index % 4));
                    }
                };
                put(0, row % self.rows, lhs_scale.row(row));
                for column in 0..half {
                    put(
                        1,
                        usize::from(band.beside_first_half) * half + column,
                        rhs_scale.row(band.b_half * half + column),
                    );
                }
            });
        }
        if let Some(metadata) = inputs.metadata.as_ref().map(matrix) {
            let is_wide = self.arithmetic.a.bytes() > 1;
            let halves_per_step = if is_wide { 2 } else { 4 };
            for (row, indices) in metadata.axis_iter(Axis(0)).enumerate() {
                for (position, &index) in indices.iter().enumerate() {
                    let (step, half) =
                        (position / 8 / halves_per_step, position / 8 % halves_per_step);
                    let (cell, shift) =
                        metadata_halves(is_wide, (row % self.rows) as u32, half as u32);
                    let column =
                        self.metadata_column + step * halves_per_step / 2 + cell.column as usize;
                    tmem[[row / self.rows, cell.lane as usize, column]] |=
                        (index as u32) << (shift + 2 * (position % 8) as u32);
                }
            }
        }
    }

    fn instructions(
        &self,
        script: &mut Script,
        op: &Tcgen05Mma,
        allocation: &TmemAllocation,
        a: Option<&Stored>,
        b: &Stored,
        accumulates: bool,
    ) -> Outcome<Vec<Mma>> {
        let mut instructions = Vec::new();
        let at_column =
            |script: &mut Script, column| script.tmem_address(allocation, column as u64);
        let descriptor =
            |script: &mut Script, bits| Descriptor { bits: script.constant(bits), origin: None };
        for (first_n, step) in (0..self.n)
            .step_by(MAX_N)
            .flat_map(|first| (0..self.steps).map(move |step| (first, step)))
        {
            let scale = step * self.scaling.map_or(0, Scaling::scale_count);
            let metadata = if self.arithmetic.a.bytes() > 1 { step } else { 2 * step };
            let shape = InstructionDescriptor {
                arithmetic: self.arithmetic,
                scaling: self.scaling,
                m: (self.rows * self.blocks) as u32,
                n: self.n.min(MAX_N) as u32,
                negate: [false; 2],
                transpose: [op.operands.lhs_transpose, !op.operands.rhs_transpose],
                first_scale: [scale as u32 % 4; 2],
                selector: if op.sparse { metadata as u32 % 2 } else { 0 },
            };
            let Some(bits) = shape.encode(self.variant) else {
                return unfit("no instruction has these types");
            };
            instructions.push(Mma {
                variant: self.variant,
                d: at_column(script, first_n),
                a: match a {
                    Some(a) => Lhs::Shared(descriptor(script, a.descriptor(0, step * self.depth))),
                    None => Lhs::Tmem(at_column(
                        script,
                        self.lhs_column.unwrap_or(0) + step * LHS_COLUMNS,
                    )),
                },
                b: descriptor(
                    script,
                    b.descriptor(first_n, (step * self.depth) << u32::from(op.sparse)),
                ),
                disabled_lanes: Box::default(),
                input_shift: 0,
                instruction_descriptor: script.constant(bits.into()),
                accumulate: script.constant((accumulates || step > 0).into()),
                metadata: op
                    .sparse
                    .then(|| at_column(script, self.metadata_column + metadata / 2 * 2)),
                scales: self.scaling.map(|_| {
                    self.scale_columns
                        .map(|(first, per_word)| at_column(script, first + scale / 4 * per_word))
                }),
            });
        }
        Ok(instructions)
    }
}
