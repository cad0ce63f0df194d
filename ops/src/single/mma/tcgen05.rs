//! The program of a `tcgen05_mma`: fill both memories, issue the instructions, read the result.

use crate::config::mma::Tcgen05Mma;
use crate::config::mma::plan::{MAX_N, Plan};
use ndarray::{Array2, Array3, ArrayView2, s};
use tilesim_isa::gpu::tcgen05::{
    Band, InstructionDescriptor, Lhs, Mma, TMEM_LANES, Tcgen05Op, metadata_halves, parts_of_b,
    scale_cell,
};
use tilesim_isa::gpu::wgmma::Descriptor;
use tilesim_isa::gpu::{Reg, Special};
use tilesim_isa::mma::{Arithmetic, Element};
use tilesim_isa::number::{Dtype, Float};
use tilesim_isa::target::Gpu;

use super::stored::{Packing, Stored, swizzle_of};
use super::{MmaInputs, Outcome, matrix, unfit, words};
use crate::single::script_tmem::TmemAllocation;
use crate::single::{Script, Tensor};

pub(super) fn run(
    op: &Tcgen05Mma,
    arithmetic: Arithmetic,
    chip: &'static Gpu,
    inputs: &MmaInputs,
) -> Outcome<Tensor> {
    let plan = Plan::new(op, arithmetic).or_else(unfit)?;
    let (lhs, rhs) = (matrix(&inputs.lhs), matrix(&inputs.rhs));
    let (mut images, mut stored) = (Vec::new(), None);
    let mut tmem = Array3::zeros((plan.blocks, TMEM_LANES as usize, plan.columns));
    for block in 0..plan.blocks {
        let (rows, half) = (block * plan.rows..(block + 1) * plan.rows, rhs.ncols() / plan.blocks);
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
            instructions.into_iter().for_each(|op| script.tcgen05(op));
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

impl Plan {
    fn packing(&self, dtype: Dtype) -> Packing {
        Packing { bits: dtype.bits(), padded: dtype.bits() < 8 && !self.shape.is_packed() }
    }

    /// Calls `visit` with each lane that a row of a block's lies on, and the band that it is in.
    fn for_each_lane(&self, mut visit: impl FnMut(usize, usize, usize, &Band)) {
        for block in 0..self.blocks {
            for band in self.bands() {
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
        let part = self.n / parts_of_b(self.bands());
        self.for_each_lane(|block, lane, row, band| {
            for column in 0..part {
                visit(
                    [block, lane, usize::from(band.beside_first_half) * part + column],
                    (row, band.b_part * part + column),
                );
            }
        });
    }

    fn fill_tmem(&self, tmem: &mut Array3<u32>, inputs: &MmaInputs, lhs: ArrayView2<u64>) {
        if let Some(acc) = inputs.acc.as_ref().map(matrix) {
            self.for_each_result(|place, cell| tmem[place] = acc[cell] as u32);
        }
        if let Some(first) = self.lhs_column {
            let is_centred =
                self.shape.arithmetic.a == Element::Float(Float::E2m1) && !self.shape.is_packed();
            let packing =
                Packing { bits: 8 * self.shape.depth_bytes() / self.depth as u32, padded: false };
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
                        rhs_scale.row(band.b_part * half + column),
                    );
                }
            });
        }
        if let Some(metadata) = inputs.metadata.as_ref().map(matrix) {
            let is_wide = self.shape.arithmetic.a.bytes() > 1;
            let halves_per_step = if is_wide { 2 } else { 4 };
            self.for_each_lane(|block, lane, row, _| {
                for (position, &index) in metadata.row(row).iter().enumerate() {
                    let (step, half) =
                        (position / 8 / halves_per_step, position / 8 % halves_per_step);
                    let (cell, shift) = metadata_halves(is_wide, lane as u32, half as u32);
                    let column =
                        self.metadata_column + step * halves_per_step / 2 + cell.column as usize;
                    tmem[[block, cell.lane as usize, column]] |=
                        (index as u32) << (shift + 2 * (position % 8) as u32);
                }
            });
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
    ) -> Outcome<Vec<Tcgen05Op>> {
        let (form, mut instructions) = (op.ptx.clone().unwrap_or_default(), Vec::new());
        let at_column =
            |script: &mut Script, column| script.tmem_address(allocation, column as u64);
        let descriptor = |script: &mut Script, operand: &Stored, line, k| {
            let mut descriptor = operand.descriptor(line, k);
            if self.shape.is_k96 {
                // A row of 48 bytes goes on in the next tile.
                descriptor.leading_offset += descriptor.start / 128 * 128;
                descriptor.absolute_leading = true;
            }
            Descriptor { bits: script.constant(descriptor.encode()), origin: None }
        };
        let disabled_lanes = self.lane_mask(script, &form.disabled_lanes);
        // An operation with two instructions side by side has no shifts.
        let passes = (0..self.n)
            .step_by(MAX_N)
            .flat_map(|first| (0..=form.lhs_shifts).map(move |pass| (first, pass)));
        for ((first_n, pass), step) in
            passes.flat_map(|pass| (0..self.steps).map(move |step| (pass, step)))
        {
            let (is_first, shifts) = (pass == 0 && step == 0, pass < form.lhs_shifts);
            let scale = step * self.shape.scale_count() as usize;
            let metadata = if self.shape.arithmetic.a.bytes() > 1 { step } else { 2 * step };
            let shape = InstructionDescriptor {
                first_scale: [scale as u32 % 4; 2],
                selector: if op.sparse { metadata as u32 % 2 } else { 0 },
                ..self.shape
            };
            let Some(bits) = shape.encode(self.variant) else {
                return unfit("no instruction has these types");
            };
            let lhs_column = self.lhs_column.unwrap_or(0) + step * shape.depth_bytes() as usize / 4;
            instructions.push(Tcgen05Op::Mma(Mma {
                variant: self.variant,
                d: at_column(script, first_n),
                a: match a {
                    Some(a) => Lhs::Shared(descriptor(script, a, 0, step * self.depth)),
                    None => Lhs::Tmem(at_column(script, lhs_column)),
                },
                b: descriptor(script, b, first_n, (step * self.depth) << u32::from(op.sparse)),
                disabled_lanes: disabled_lanes.clone(),
                input_shift: if is_first { form.scale_input_d } else { 0 },
                instruction_descriptor: script.constant(bits.into()),
                accumulate: script.constant((accumulates || !is_first).into()),
                metadata: op
                    .sparse
                    .then(|| at_column(script, self.metadata_column + metadata / 2 * 2)),
                scales: shape.scaling.map(|_| {
                    self.scale_columns
                        .map(|(first, per_word)| at_column(script, first + scale / 4 * per_word))
                }),
                column_mask: form.zero_column_mask.map(|bits| script.constant(bits)),
                shifts_a: shifts && form.ashift,
                collector: Default::default(),
            }));
            if shifts && !form.ashift {
                let address = at_column(script, lhs_column);
                instructions.push(Tcgen05Op::Shift { address, paired: op.collective });
            }
        }
        Ok(instructions)
    }

    /// The words of `disable-output-lane`.
    fn lane_mask(&self, script: &mut Script, lanes: &[u32]) -> Box<[Reg]> {
        let word = |index: u32| {
            let own = lanes.iter().filter(|&lane| lane / 32 == index);
            script.constant(own.fold(0, |all, lane| all | 1 << (lane % 32)))
        };
        (0..4 * self.blocks as u32).map(word).collect()
    }
}
