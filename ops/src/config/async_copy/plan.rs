//! Turns a copy into a tensor map and a box for each block, by the steps of JAX's lowering.

use super::{AsyncCopy, AsyncCopyError as Error, Direction, ReductionOp};
use tilesim_isa::Target;
use tilesim_isa::feature::Feature;
use tilesim_isa::gpu::Swizzle;
use tilesim_isa::gpu::tma::{MAX_BOX_SIZE, MAX_RANK, Reduction, TensorMap, TmaType};
use tilesim_isa::number::{Dtype, Float};
use tilesim_isa::target::{Chip, Gpu};

const BARRIER_BYTES: u64 = 8;
pub(super) const CHUNK_BITS: u64 = 128;

/// One dimension of the array and of the slice, in elements.
#[derive(Clone, Copy, Debug)]
struct Dimension {
    size: u64,
    stride: u64,
    /// What one block copies.
    length: u64,
    start: i64,
    /// How many blocks share the dimension.
    parts: u64,
    indexed: bool,
}

/// The TMA instructions that a legal copy becomes: one in each block.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Plan {
    pub chip: &'static Gpu,
    pub swizzle: Swizzle,
    pub reduction: Option<Reduction>,
    dtype: TmaType,
    bits: u64,
    /// Outermost first.
    dimensions: Vec<Dimension>,
}

impl Plan {
    /// For the array at `address`. Types narrower than a byte move as bytes.
    pub fn tensor_map(&self, address: u64) -> TensorMap {
        let mut map = TensorMap::new(self.dtype, self.dimensions.len(), address);
        map.swizzle = self.swizzle.into();
        for (d, dimension) in self.dimensions.iter().rev().enumerate() {
            let packing = self.packing(d);
            map.sizes[d] = dimension.size.div_ceil(packing);
            map.box_sizes[d] = dimension.length / packing;
            map.strides[d] = dimension.stride.saturating_mul(self.bits) / 8;
        }
        map
    }

    /// The corner of a block's box, innermost first, and its offset in shared memory. `None` if the
    /// box starts inside a byte, or beyond what a coordinate can hold.
    pub fn part(&self, mut block: u64) -> Option<(Vec<i32>, u64)> {
        let (mut corner, mut elements) = (Vec::new(), 0);
        for (dimension, d) in self.dimensions.iter().zip((0..self.dimensions.len()).rev()) {
            let offset = block % dimension.parts * dimension.length;
            block /= dimension.parts;
            elements = elements * dimension.length * dimension.parts + offset;
            let (start, packing) =
                (dimension.start.checked_add_unsigned(offset)?, self.packing(d) as i64);
            corner.insert(0, i32::try_from(start / packing).ok().filter(|_| start % packing == 0)?);
        }
        Some((corner, elements * self.bits / 8))
    }

    /// The array's elements in one of the tensor map's, along its dimension `d`.
    fn packing(&self, d: usize) -> u64 {
        if d == 0 { (8 / self.bits).max(1) } else { 1 }
    }
}

impl AsyncCopy {
    /// Checks the copy, and says how it is made.
    #[doc(hidden)]
    pub fn plan(&self, target: Target) -> Result<Plan, Error> {
        let Chip::Gpu(chip) = target.chip else { return Err(Error::Target(target.name)) };
        if !chip.features.has(Feature::Tma) {
            return Err(Error::NoTma(target.name));
        }
        self.check_form()?;
        let (dtype, bits) = (self.dtype, u64::from(self.dtype.bits()));
        let transformed = self.transformed_shape();
        let smem_shape = self.smem_shape.as_ref().filter(|s| !s.is_empty()).unwrap_or(&transformed);
        let smem_bits = smem_shape.iter().fold(bits, |all, &size| all.saturating_mul(size));
        let (bytes, limit) = (smem_bits / 8 + BARRIER_BYTES, chip.smem_bytes_per_block);
        if bytes > limit.into() {
            return Err(Error::SmemLimit { bytes, limit });
        }
        let mut starts = self.slice_start.iter().flatten().zip(&self.slice_shape);
        if let Some((&start, _)) = starts.find(|(start, length)| **start < 0 && length.is_some()) {
            return Err(Error::NegativeStart(start));
        }
        if let Some(op) = self.reduction_op.filter(|op| !op.takes(dtype)) {
            return Err(Error::ReductionType { op, dtype });
        }
        let loads = self.direction == Direction::GmemToSmem;
        if self.collective_size > 1 && !loads {
            return Err(Error::CollectiveStore);
        }
        let mut dimensions = self.dimensions();
        let tiling = self.tiles();
        if dimensions.iter().rev().zip(tiling.iter().rev()).any(|(d, tile)| d.length % tile != 0) {
            return Err(Error::SliceTiling { slice: lengths(&dimensions), tiling: tiling.into() });
        }
        if *smem_shape != transformed {
            return Err(Error::SmemShape { smem: smem_shape.clone(), slice: transformed });
        }
        if matches!(self.gmem_shape[..], [_, .., row] if row * bits % CHUNK_BITS != 0) {
            return Err(Error::GmemStrides);
        }
        tile(&mut dimensions, tiling)?;
        transpose(&mut dimensions, self.permutation());
        reduce_rank(&mut dimensions)?;
        let swizzle = self.swizzle.filter(|&bytes| bytes != 16);
        split(&mut dimensions, self.collective_size, swizzle.is_some())?;
        check_box(&dimensions, bits, swizzle)?;
        let tma_type = tma_type(dtype, self.reduction_op).ok_or(Error::Dtype(dtype))?;
        if let Some(last) = dimensions.last().filter(|last| last.stride != 1) {
            return Err(Error::LastStride(last.stride));
        }
        if loads && self.reduction_op.is_some() {
            return Err(Error::ReducingLoad);
        }
        // JAX leaves these two to the driver.
        let span = swizzle.unwrap_or(16);
        let swizzle = Swizzle::from_span(span).ok_or(Error::SwizzleSize(span))?;
        let (blocks, limit) = (self.collective_size, chip.blocks_per_cluster);
        if blocks > limit.into() {
            return Err(Error::ClusterSize { blocks, limit });
        }
        let reduction = self.reduction_op.map(ReductionOp::instruction);
        Ok(Plan { chip, swizzle, reduction, dtype: tma_type, bits, dimensions })
    }

    /// What JAX takes for granted. After this, no product of the array's sizes overflows.
    fn check_form(&self) -> Result<(), Error> {
        let require = |holds: bool, field, requirement| {
            if holds { Ok(()) } else { Err(Error::Malformed { field, requirement }) }
        };
        let (positive, per_dimension) =
            ("must have sizes of at least 1", "must have an entry for each of `gmem_shape`");
        let (rank, sliced) = (self.gmem_shape.len(), self.slice_shape.iter().flatten().count());
        let starts = self.slice_start.as_ref().map_or(0, Vec::len);
        let (tiling, order) = (self.tiles(), self.permutation());
        let is_number = self.dtype != Dtype::Bool && self.dtype.bits().is_power_of_two();
        require(is_number, "dtype", "must be a number type whose width is a power of 2")?;
        require((1..=64).contains(&rank), "gmem_shape", "must have 1 to 64 dimensions")?;
        require(!self.gmem_shape.contains(&0), "gmem_shape", positive)?;
        let fits = self.dtype.bytes(&self.gmem_shape).is_some();
        require(fits, "gmem_shape", "must make an array of less than 2^61 bytes")?;
        require(self.slice_shape.len() == rank, "slice_shape", per_dimension)?;
        require(!self.slice_shape.contains(&Some(0)), "slice_shape", positive)?;
        require(starts == 0 || starts == rank, "slice_start", per_dimension)?;
        require(!tiling.contains(&0), "tiling", positive)?;
        require(tiling.len() <= sliced, "tiling", "must not have more dimensions than the slice")?;
        let axes = sliced + tiling.len();
        require(
            order.is_empty() || order.len() == axes && (0..axes).all(|axis| order.contains(&axis)),
            "transpose",
            "must name each dimension of the tiled slice once, counting from 0",
        )?;
        require(self.collective_size > 0, "collective_size", "must be at least 1")
    }

    /// The indexed dimensions come first.
    fn dimensions(&self) -> Vec<Dimension> {
        let mut dimensions = Vec::with_capacity(self.gmem_shape.len() + self.tiles().len());
        let mut stride: u64 = self.gmem_shape.iter().product();
        for (axis, (&size, &length)) in self.gmem_shape.iter().zip(&self.slice_shape).enumerate() {
            stride /= size;
            let start = self.slice_start.as_ref().and_then(|s| s.get(axis).copied()).unwrap_or(0);
            let (indexed, length) = (length.is_none(), length.unwrap_or(1));
            // A negative index counts from the end.
            let start = if start < 0 { start.saturating_add_unsigned(size) } else { start };
            dimensions.push(Dimension { size, stride, length, start, parts: 1, indexed });
        }
        dimensions.sort_by_key(|dimension| !dimension.indexed);
        dimensions
    }
}

fn lengths(dimensions: &[Dimension]) -> Vec<u64> {
    dimensions.iter().map(|dimension| dimension.length).collect()
}

/// Each tiled dimension comes to count tiles, and the dimensions of a tile follow at the end.
fn tile(dimensions: &mut Vec<Dimension>, tiling: &[u64]) -> Result<(), Error> {
    let rank = dimensions.len();
    for (dimension, &tile) in (0..rank).rev().zip(tiling.iter().rev()) {
        let whole @ Dimension { size, stride, length, start, .. } = dimensions[dimension];
        let inner = tile.min(size);
        if size % inner != 0 {
            return Err(Error::ArrayTiling { dimension, tile, size });
        }
        let (tiles_before, within) = (start.div_euclid(tile as i64), start.rem_euclid(tile as i64));
        dimensions[dimension] = Dimension {
            size: size / inner,
            stride: stride * inner,
            length: length / tile,
            start: tiles_before,
            ..whole
        };
        dimensions.insert(rank, Dimension { size: inner, length: tile, start: within, ..whole });
    }
    Ok(())
}

fn transpose(dimensions: &mut Vec<Dimension>, order: &[usize]) {
    let first = dimensions.len() - order.len();
    let before = dimensions.split_off(first);
    dimensions.extend(order.iter().map(|&axis| before[axis]));
}

/// Drops unit dimensions and, if need be, merges the indexed ones.
fn reduce_rank(dimensions: &mut Vec<Dimension>) -> Result<(), Error> {
    dimensions.retain(|dimension| (dimension.size, dimension.length) != (1, 1));
    let indexed = &dimensions[..dimensions.partition_point(|dimension| dimension.indexed)];
    if dimensions.len() > MAX_RANK && !indexed.is_empty() {
        // Each stride of a contiguous array divides those before it.
        let innermost = indexed[indexed.len() - 1];
        let mut merged = Dimension { size: 1, start: 0, ..innermost };
        for dimension in indexed {
            let step = dimension.stride / innermost.stride;
            merged.size += (dimension.size - 1) * step;
            merged.start = merged.start.saturating_add(dimension.start.saturating_mul(step as i64));
        }
        dimensions.splice(..indexed.len(), [merged]);
    }
    if dimensions.len() > MAX_RANK { Err(Error::Rank) } else { Ok(()) }
}

/// Shares the box among `blocks`, outermost dimension first. Swizzled rows stay whole.
fn split(dimensions: &mut [Dimension], blocks: u64, swizzled: bool) -> Result<(), Error> {
    let (mut rest, candidates) = (blocks, dimensions.len().saturating_sub(swizzled.into()));
    for dimension in &mut dimensions[..candidates] {
        let parts = rest.min(dimension.length);
        if rest.max(dimension.length) % parts != 0 {
            break;
        }
        (dimension.parts, dimension.length, rest) = (parts, dimension.length / parts, rest / parts);
    }
    if rest == 1 {
        Ok(())
    } else {
        Err(Error::CollectiveSplit { slice: lengths(dimensions), blocks })
    }
}

fn check_box(dimensions: &[Dimension], bits: u64, swizzle: Option<u64>) -> Result<(), Error> {
    let actual = dimensions.last().map_or(1, |last| last.length);
    if !(actual * bits).is_multiple_of(CHUNK_BITS) {
        return Err(Error::RowBits(actual * bits));
    }
    if let Some(swizzle) = swizzle {
        let expected = swizzle.saturating_mul(8) / bits;
        if actual != expected {
            return Err(Error::SwizzleWidth { swizzle, expected, actual });
        }
    }
    if dimensions.iter().any(|dimension| dimension.length > MAX_BOX_SIZE) {
        return Err(Error::BoxSize(lengths(dimensions)));
    }
    Ok(())
}

fn tma_type(dtype: Dtype, op: Option<ReductionOp>) -> Option<TmaType> {
    let signed = matches!(op, Some(ReductionOp::Smin | ReductionOp::Smax));
    Some(match (dtype, dtype.bits()) {
        (Dtype::Float(format), _) if format == Float::F64 || !format.has_negative_zero() => {
            return None;
        }
        (Dtype::Float(Float::F32), _) => TmaType::F32,
        (Dtype::Float(Float::F16), _) => TmaType::F16,
        (Dtype::Float(Float::Bf16), _) => TmaType::Bf16,
        (_, 64) if signed => TmaType::S64,
        (_, 32) if signed => TmaType::S32,
        (_, 64) => TmaType::U64,
        (_, 32) => TmaType::U32,
        (_, 16) => TmaType::U16,
        _ => TmaType::U8,
    })
}

impl ReductionOp {
    fn takes(self, dtype: Dtype) -> bool {
        use ReductionOp::*;
        match dtype {
            Dtype::Float(Float::F32) => self == Add,
            Dtype::Float(Float::F16 | Float::Bf16) => matches!(self, Add | Min | Max),
            Dtype::Int(32) | Dtype::Uint(32) => !matches!(self, Min | Max),
            Dtype::Int(64) | Dtype::Uint(64) => !matches!(self, Min | Max | Inc | Dec),
            _ => false,
        }
    }

    /// The sign goes into the tensor map's type.
    fn instruction(self) -> Reduction {
        match self {
            ReductionOp::Add => Reduction::Add,
            ReductionOp::Min | ReductionOp::Umin | ReductionOp::Smin => Reduction::Min,
            ReductionOp::Max | ReductionOp::Umax | ReductionOp::Smax => Reduction::Max,
            ReductionOp::Inc => Reduction::Inc,
            ReductionOp::Dec => Reduction::Dec,
            ReductionOp::And => Reduction::And,
            ReductionOp::Or => Reduction::Or,
            ReductionOp::Xor => Reduction::Xor,
        }
    }
}
