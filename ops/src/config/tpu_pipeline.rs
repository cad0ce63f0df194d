//! A `pallas_call` on a TPU, and whether its windows and scratch fit in VMEM.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::block_spec::{BlockSpecError, Blocking, Origin, fits, sizes};
use super::{Check, Class, Rule};
use tilesim_isa::Target;
use tilesim_isa::number::Dtype;
use tilesim_isa::target::Chip;
use tilesim_isa::tpu::vmem;

/// The buffers of a block pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TpuPipeline {
    /// Messages call them `args[0]`, `args[1]` and so on.
    pub inputs: Vec<Operand>,
    /// Messages call them `outputs[0]`, `outputs[1]` and so on.
    pub outputs: Vec<Operand>,
    /// Buffers that last from step to step. By default there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scratch: Vec<Scratch>,
    /// `None` is the target's default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vmem_limit_bytes: Option<u64>,
}

/// An array in HBM, and the window through which the body sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Operand {
    /// In elements. It need not be a multiple of the block.
    pub array_shape: Vec<u64>,
    /// A dimension that is `None` is squeezed, and counts as 1.
    pub block_shape: Vec<Option<u64>>,
    /// Of both the array and the block.
    pub dtype: Dtype,
    /// The argument of `pl.Buffered`: 1 or, by default, 2.
    #[serde(default = "double")]
    pub buffer_count: u64,
}

/// A `pltpu.VMEM` buffer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scratch {
    /// The whole buffer's, in elements and before padding.
    pub block_shape: Vec<u64>,
    /// Its width also decides the padding.
    pub dtype: Dtype,
}

fn double() -> u64 {
    2
}

/// A number of bytes, shown as the TPU compiler shows it: `1B`, `12.0K`, `10.10M`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

/// A rule that a block pipeline breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TpuPipelineError {
    /// The target, named here, is a GPU.
    #[error("A block pipeline needs a TPU, and {0} is a GPU.")]
    NotATpu(&'static str),
    /// An operand breaks a rule of block specs.
    #[error(transparent)]
    Block(#[from] BlockSpecError),
    /// The scratch buffer at this index is empty, or too large to address.
    #[error("Every size of scratch[{0}] must be at least 1, with fewer than 2**64 bits in all.")]
    ScratchSize(usize),
    /// A window that is not its whole array has neither one buffer nor two.
    #[error("Only single (1) and double (2) buffering are supported. Got {count}.")]
    #[expect(missing_docs, reason = "the message explains the fields")]
    BufferCount { origin: Origin, count: u64 },
    /// One window's buffers alone take more bytes than a core has VMEM.
    #[error(
        "RESOURCE_EXHAUSTED: Allocation (size={size}) would exceed memory (size={capacity}) for \
         the window of {origin}."
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    WindowTooLarge { origin: Origin, size: u64, capacity: u64 },
    /// Windows and scratch together exceed a core's VMEM, so no limit would do.
    #[error(
        "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space \
         vmem. Used {used} of {capacity} vmem. Exceeded vmem capacity by {}.",
        Bytes(.used.0 - .capacity.0)
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    OverCapacity { used: Bytes, capacity: Bytes },
    /// They exceed `vmem_limit_bytes`. `size` is the scratch alone, if that is already over it.
    #[error(
        "RESOURCE_EXHAUSTED: E1001: CompileTimeScopedVmemOom:\nRan out of memory in memory space \
         vmem while allocating on stack for the kernel. Scoped allocation with size {size} and \
         limit {limit} exceeded scoped vmem limit by {}.",
        Bytes(.size.0 - .limit.0)
    )]
    #[expect(missing_docs, reason = "the message explains the fields")]
    OverLimit { size: Bytes, limit: Bytes },
}

impl Operand {
    /// Double-buffered, with no dimension squeezed.
    pub fn new(array_shape: impl Into<Vec<u64>>, block_shape: &[u64], dtype: Dtype) -> Self {
        let block_shape = block_shape.iter().copied().map(Some).collect();
        Operand { array_shape: array_shape.into(), block_shape, dtype, buffer_count: double() }
    }

    /// The block's size in each dimension, squeezed or not.
    pub fn block_sizes(&self) -> impl Iterator<Item = u64> + Clone {
        sizes(&self.block_shape)
    }

    /// What all its buffers take, padding included.
    pub fn vmem_bytes(&self) -> u64 {
        let bits = vmem::element_bits(self.dtype);
        vmem::window_bytes(&self.array_shape, self.block_sizes(), bits, self.buffer_count)
    }

    fn blocking(&self, origin: Origin) -> Blocking<'_> {
        Blocking { origin, array: &self.array_shape, block: &self.block_shape, dtype: self.dtype }
    }

    /// Halves the block's outermost dimension that can be halved and stay legal.
    fn halve(&mut self) -> bool {
        let rank = self.block_shape.len();
        self.block_shape.iter_mut().enumerate().any(|(axis, size)| {
            let tile = match rank - axis {
                1 if rank == 1 => 1024,
                1 => 128,
                2 => 8,
                _ => 1,
            };
            let size = size.as_mut().filter(|size| **size > tile);
            size.map(|size| *size = (*size / 2).next_multiple_of(tile)).is_some()
        })
    }
}

impl Scratch {
    /// Padding included.
    pub fn vmem_bytes(&self) -> u64 {
        vmem::scratch_bytes(&self.block_shape, vmem::element_bits(self.dtype))
    }
}

impl TpuPipeline {
    /// With no scratch, and the target's default limit.
    pub fn new(inputs: Vec<Operand>, outputs: Vec<Operand>) -> Self {
        TpuPipeline { inputs, outputs, scratch: Vec::new(), vmem_limit_bytes: None }
    }

    /// The smallest `vmem_limit_bytes` that is enough.
    pub fn vmem_bytes(&self) -> u64 {
        let windows = self.operands().map(|(_, operand)| operand.vmem_bytes());
        windows.fold(self.scratch_bytes(), u64::saturating_add)
    }

    /// The inputs, then the outputs.
    pub fn operands(&self) -> impl Iterator<Item = (Origin, &Operand)> {
        let inputs = (0..).map(Origin::Input).zip(&self.inputs);
        inputs.chain((0..).map(Origin::Output).zip(&self.outputs))
    }

    fn scratch_bytes(&self) -> u64 {
        self.scratch.iter().map(Scratch::vmem_bytes).fold(0, u64::saturating_add)
    }

    fn with_operand(&self, origin: Origin, change: impl FnOnce(&mut Operand)) -> Self {
        let mut changed = self.clone();
        change(match origin {
            Origin::Input(index) => &mut changed.inputs[index],
            Origin::Output(index) => &mut changed.outputs[index],
        });
        changed
    }

    /// Halves the largest blocks until all fits in `budget`, if it ever does.
    fn shrunk_to(&self, budget: u64) -> Option<Self> {
        let mut shrunk = self.clone();
        while shrunk.vmem_bytes() > budget {
            let mut operands: Vec<_> =
                shrunk.inputs.iter_mut().chain(&mut shrunk.outputs).collect();
            operands.sort_by_key(|operand| std::cmp::Reverse(operand.vmem_bytes()));
            let halved = operands.into_iter().find_map(|o| o.halve().then_some(o))?;
            halved.buffer_count = halved.buffer_count.clamp(1, 2);
        }
        Some(shrunk)
    }
}

impl Check for TpuPipeline {
    type Error = TpuPipelineError;

    fn check(&self, target: Target) -> Result<(), TpuPipelineError> {
        let Chip::Tpu(chip) = target.chip else {
            return Err(TpuPipelineError::NotATpu(target.name));
        };
        self.operands()
            .try_for_each(|(origin, operand)| operand.blocking(origin).check_shapes())?;
        let is_sized = |scratch: &Scratch| fits(scratch.block_shape.iter().copied(), scratch.dtype);
        if let Some(index) = self.scratch.iter().position(|scratch| !is_sized(scratch)) {
            return Err(TpuPipelineError::ScratchSize(index));
        }
        self.operands().try_for_each(|(at, operand)| operand.blocking(at).check_tiles(false))?;
        for (origin, operand) in self.operands() {
            let count = operand.buffer_count;
            if !(1..=2).contains(&count) && !operand.blocking(origin).is_whole() {
                return Err(TpuPipelineError::BufferCount { origin, count });
            }
        }
        let (capacity, scratch) = (chip.vmem_bytes, self.scratch_bytes());
        let mut used = scratch;
        for (origin, operand) in self.operands() {
            let size = operand.vmem_bytes();
            if size > capacity {
                return Err(TpuPipelineError::WindowTooLarge { origin, size, capacity });
            }
            used = used.saturating_add(size);
        }
        if used > capacity {
            let (used, capacity) = (Bytes(used), Bytes(capacity));
            return Err(TpuPipelineError::OverCapacity { used, capacity });
        }
        let limit = self.vmem_limit_bytes.unwrap_or(chip.default_vmem_limit_bytes);
        match [scratch, used].into_iter().find(|&size| size > limit) {
            Some(size) => {
                Err(TpuPipelineError::OverLimit { size: Bytes(size), limit: Bytes(limit) })
            }
            None => Ok(()),
        }
    }

    fn repairs(&self, target: Target, error: &TpuPipelineError) -> Vec<Self> {
        let Chip::Tpu(chip) = target.chip else { return Vec::new() };
        let limit = self.vmem_limit_bytes.unwrap_or(chip.default_vmem_limit_bytes);
        let limit = limit.min(chip.vmem_bytes);
        match error {
            TpuPipelineError::NotATpu(_) => Vec::new(),
            TpuPipelineError::Block(error) => {
                let Some(subject) = error.subject() else { return Vec::new() };
                let change = |array: Vec<u64>, block| {
                    self.with_operand(subject.origin, |operand| {
                        (operand.array_shape, operand.block_shape) = (array, block);
                    })
                };
                let array = subject.nonempty_array();
                match error {
                    BlockSpecError::RankZero(_) => vec![change(vec![1], vec![Some(1)])],
                    _ if array != subject.array_shape => {
                        vec![change(array, subject.block_shape.clone())]
                    }
                    _ => {
                        error.legal_blocks().into_iter().map(|b| change(array.clone(), b)).collect()
                    }
                }
            }
            &TpuPipelineError::ScratchSize(index) => {
                let mut changed = self.clone();
                changed.scratch.remove(index);
                vec![changed]
            }
            &TpuPipelineError::BufferCount { origin, count } => {
                vec![self.with_operand(origin, |operand| operand.buffer_count = count.clamp(1, 2))]
            }
            TpuPipelineError::WindowTooLarge { .. } | TpuPipelineError::OverCapacity { .. } => {
                [limit, chip.vmem_bytes].into_iter().filter_map(|to| self.shrunk_to(to)).collect()
            }
            TpuPipelineError::OverLimit { .. } => {
                let raised = Self { vmem_limit_bytes: Some(self.vmem_bytes()), ..self.clone() };
                [raised].into_iter().chain(self.shrunk_to(limit)).collect()
            }
        }
    }
}

impl Rule for TpuPipelineError {
    fn class(&self) -> Class {
        match self {
            Self::NotATpu(_) | Self::ScratchSize(_) => Class::ValueError,
            Self::Block(error) => error.class(),
            Self::BufferCount { .. } => Class::LoweringException,
            Self::WindowTooLarge { .. } | Self::OverCapacity { .. } | Self::OverLimit { .. } => {
                Class::JaxRuntimeError
            }
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::NotATpu(_) => "needs-tpu",
            Self::Block(error) => error.name(),
            Self::ScratchSize(_) => "scratch-size",
            Self::BufferCount { .. } => "buffer-count",
            Self::WindowTooLarge { .. } => "window-over-capacity",
            Self::OverCapacity { .. } => "vmem-capacity",
            Self::OverLimit { .. } => "vmem-limit",
        }
    }

    fn reason(&self) -> &'static str {
        match self {
            Self::NotATpu(_) => {
                "The pipeline moves blocks between HBM and VMEM, which a GPU lacks."
            }
            Self::Block(error) => error.reason(),
            Self::ScratchSize(_) => {
                "An empty buffer holds nothing, and no address reaches past 64 bits."
            }
            Self::BufferCount { .. } => {
                "The compiler's pipeline fetches at most one step ahead. Deeper buffering needs \
                 `pltpu.emit_pipeline`."
            }
            Self::WindowTooLarge { .. } => {
                "The buffers of one window are one allocation, and this one is larger than all of \
                 a core's VMEM."
            }
            Self::OverCapacity { .. } => {
                "Every window and all scratch are in VMEM at once, padded to whole tiles, and no \
                 limit gives a core more VMEM than it has."
            }
            Self::OverLimit { .. } => {
                "A kernel gets only `vmem_limit_bytes` of VMEM. That must hold its scratch and \
                 each window's buffers, padded to whole tiles."
            }
        }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The compiler truncates to the unit below the one that it prints.
        let in_unit = |shift: u32| (self.0 >> (shift - 10)) as f64 / 1024.0;
        match self.0.max(1).ilog2() {
            ..10 => write!(f, "{}B", self.0),
            10..20 => write!(f, "{:.1}K", in_unit(10)),
            20..30 => write!(f, "{:.2}M", in_unit(20)),
            _ => write!(f, "{:.2}G", in_unit(30)),
        }
    }
}
