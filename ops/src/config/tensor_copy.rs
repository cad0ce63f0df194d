//! One `cp.async.bulk.tensor` or `cp.reduce.async.bulk.tensor`, with any tensor map.

use serde::{Deserialize, Serialize};
pub use tilesim_isa::gpu::tma::Reduction;

use super::Check;
use super::async_copy::Direction;
use super::rule_table::{require, rule_table};
use tilesim_isa::feature::Feature;
use tilesim_isa::gpu::tma::{self, Description, DescriptionError, MAX_RANK, Request, RequestError};
use tilesim_isa::gpu::tma::{TensorMap, TmaType, Traversal};
use tilesim_isa::target::{Chip, Gpu, Target};

const BARRIER_BYTES: u64 = 8;

/// A tensor map, as the driver takes it, and one copy through it. Lists have the outermost
/// dimension first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TensorCopy {
    /// A `CUtensorMapDataType`.
    pub element_type: u32,
    /// In elements. The last size of an interleaved tensor counts its slices.
    pub shape: Vec<u64>,
    /// In bytes, for all but the last dimension. By default the tensor is dense.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strides: Option<Vec<u64>>,
    /// What the copy moves along each dimension, or for im2col its pixels and their channels. In a
    /// record it is `box`.
    #[serde(rename = "box")]
    pub box_shape: Vec<u64>,
    /// The step along each dimension. By default all are 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub element_strides: Option<Vec<u64>>,
    /// In bytes. Both 0 and 16 are none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swizzle: Option<u64>,
    /// The bytes that the swizzle keeps together: 16 by default, or with 128 also 32 or 64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swizzle_atom: Option<u64>,
    /// Whether the halves of each 16 bytes change places on odd lines. It needs atoms of 32 bytes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub swizzle_flip: bool,
    /// The bytes of a slice of channels in an interleaved tensor: 16 or 32.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interleave: Option<u64>,
    /// Whether a load fills what lies outside the tensor with NaN, in place of zeros.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fill_nan: bool,
    /// Makes it an im2col copy, whose walk starts here along each spatial dimension.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lower_corner: Option<Vec<i16>>,
    /// Makes it an im2col copy, whose walk ends here, counted from each spatial dimension's size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upper_corner: Option<Vec<i16>>,
    /// Makes it an `.im2col::w` load, which walks along W alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wide: bool,
    /// Makes a wide load `.im2col::w::128`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub w128: bool,
    /// The pixels that a wide load adds at the end, or with `w128` after each 32.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halo: Option<u16>,
    /// What an im2col load adds to each pixel's place along each spatial dimension.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offsets: Option<Vec<u16>>,
    /// The instruction's coordinates. Zeros by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Vec<i32>>,
    /// Makes it a gather or a scatter of these rows of a matrix, in place of the row of `start`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows: Option<[i32; 4]>,
    /// By default, a load.
    #[serde(default)]
    pub direction: Direction,
    /// Only for a store. Without it, the store overwrites.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reduction_op: Option<Reduction>,
}

rule_table! {
    /// A rule that a tensor copy breaks.
    TensorCopyError;
    Target { target: &'static str } => "tensor-copy-target", ValueError,
        "{target} has no TMA for this kind of copy",
        "TMA came with Hopper, and its gathers and scatters with Blackwell.";
    Malformed { cause: String } => "tensor-copy-malformed", ValueError, "{cause}",
        "No tensor map or instruction has these fields together.";
    Map { cause: String } => "tensor-map", ValueError, "{cause}",
        "The driver refuses to encode such a map.";
    Restriction { cause: String } => "tensor-copy-restriction", ValueError, "{cause}",
        "The PTX manual forbids this use of a map that is itself legal.";
    Smem { bytes: u64, limit: u32 } => "tensor-copy-smem", ValueError,
        "the box and its mbarrier take {bytes} bytes of shared memory, but a block has {limit}",
        "A row that is narrower than its swizzle still takes up the swizzle's width.";
}

/// A legal copy, of a tensor at the address 0.
pub(crate) struct Plan {
    pub chip: &'static Gpu,
    pub map: TensorMap,
    pub request: Request,
}

impl Plan {
    pub fn shared_bytes(&self) -> u64 {
        self.request.rows(&self.map) * self.map.pitch()
    }

    /// Up to the tensor's end, and on to the 16 bytes that a store may spill into. It saturates.
    pub fn global_bytes(&self) -> u64 {
        let Plan { map, .. } = self;
        let row = (map.sizes[0] * map.unit_bits()).div_ceil(128) * 16;
        let reach = |d: usize| (map.sizes[d] - 1).saturating_mul(map.strides[d]);
        (1..map.rank).map(reach).fold(row, u64::saturating_add)
    }
}

impl TensorCopy {
    /// A plain load of the tensor's first corner.
    pub fn new(element_type: u32, shape: &[u64], box_shape: &[u64]) -> TensorCopy {
        let (shape, box_shape) = (shape.to_vec(), box_shape.to_vec());
        TensorCopy { element_type, shape, box_shape, ..TensorCopy::default() }
    }

    pub(crate) fn plan(&self, target: Target) -> Result<Plan, TensorCopyError> {
        let feature = match (self.rows, self.direction) {
            (None, _) => Feature::Tma,
            (Some(_), Direction::GmemToSmem) => Feature::TmaGather,
            (Some(_), Direction::SmemToGmem) => Feature::TmaScatter,
        };
        let chip = match target.chip {
            Chip::Gpu(chip) if chip.features.has(feature) => chip,
            _ => return Err(TensorCopyError::Target { target: target.name }),
        };
        let map = self.description().map(0).map_err(|error| match error {
            DescriptionError::Driver(cause) => TensorCopyError::Map { cause: cause.to_string() },
            other => TensorCopyError::Malformed { cause: other.to_string() },
        })?;
        let request = self
            .request(&map)
            .map_err(|cause| TensorCopyError::Malformed { cause: cause.into() })?;
        let checked = map.check(chip.features).map_err(RequestError::Map);
        checked.and_then(|()| request.check(&map, chip.features)).map_err(|error| match error {
            RequestError::Map(cause) => TensorCopyError::Map { cause: cause.to_string() },
            other => TensorCopyError::Restriction { cause: other.to_string() },
        })?;
        let plan = Plan { chip, map, request };
        let (bytes, limit) = (plan.shared_bytes() + BARRIER_BYTES, chip.smem_bytes_per_block);
        require!(bytes <= limit.into(), TensorCopyError::Smem { bytes, limit });
        Ok(plan)
    }

    fn description(&self) -> Description<'_> {
        Description {
            element_type: self.element_type,
            shape: &self.shape,
            strides: self.strides.as_deref(),
            box_shape: &self.box_shape,
            element_strides: self.element_strides.as_deref(),
            swizzle: self.swizzle.unwrap_or(0),
            swizzle_atom: self.swizzle_atom,
            swizzle_flip: self.swizzle_flip,
            interleave: self.interleave.unwrap_or(0),
            fill_nan: self.fill_nan,
            lower_corner: self.lower_corner.as_deref(),
            upper_corner: self.upper_corner.as_deref(),
            wide: self.wide,
        }
    }

    fn request(&self, map: &TensorMap) -> Result<Request, &'static str> {
        fn innermost_first<T: Copy + Default, const N: usize>(list: &Option<Vec<T>>) -> [T; N] {
            let mut values = list.iter().flatten().rev();
            std::array::from_fn(|_| values.next().copied().unwrap_or_default())
        }
        let (loads, is_im2col) = (self.direction == Direction::GmemToSmem, map.im2col.is_some());
        require!(
            self.start.as_ref().is_none_or(|it| it.len() == map.rank),
            "`start` must have an entry for each of `shape`"
        );
        require!(
            self.offsets
                .as_ref()
                .is_none_or(|it| is_im2col && loads && it.len() == map.spatial().len()),
            "`offsets` are for an im2col load, which has one for each spatial dimension"
        );
        require!(loads || !self.wide, "only a load can be `wide`");
        require!(self.wide || !(self.w128 || self.halo.is_some()), "`w128` and `halo` need `wide`");
        require!(!loads || self.reduction_op.is_none(), "only a store can have a `reduction_op`");
        require!(
            self.rows.is_none() || (map.rank == 2 && self.reduction_op.is_none()),
            "`rows` need a tensor of rank 2, and no `reduction_op`"
        );
        let mut corner: [i32; MAX_RANK] = innermost_first(&self.start);
        let offsets: [u16; MAX_RANK - 2] = innermost_first(&self.offsets);
        let traversal = match self.rows {
            Some(rows) => {
                corner[1] = rows[0];
                Traversal::FourRows(rows)
            }
            None if self.wide => {
                let (halo, [offset, ..]) = (self.halo.unwrap_or(0), offsets);
                Traversal::Wide { halo, offset, in_quarters: self.w128 }
            }
            None if is_im2col => Traversal::Im2col(offsets),
            None => Traversal::Tiled,
        };
        let direction = match loads {
            true => tma::Direction::Load { to_cluster: false },
            false => tma::Direction::Store(self.reduction_op),
        };
        Ok(Request { rank: map.rank, corner, traversal, direction })
    }

    /// The rows of a box that its type and its swizzle allow, nearest first.
    fn row_lengths(&self) -> [u64; 2] {
        let dtype = TmaType::ALL.get(self.element_type as usize).unwrap_or(&TmaType::U8);
        let (chunk, length) = (128 / dtype.shared_bits(), self.box_shape.last().copied());
        let span = self.swizzle.unwrap_or(0).clamp(16, 128) / 16;
        match dtype.is_padded() {
            true => [128; 2],
            false => [length.unwrap_or(0).clamp(1, 256).next_multiple_of(chunk), span * chunk],
        }
    }
}

impl Check for TensorCopy {
    type Error = TensorCopyError;

    fn check(&self, target: Target) -> Result<(), TensorCopyError> {
        self.plan(target).map(drop)
    }

    /// Mends the sizes, or else drops a setting.
    fn repairs(&self, target: Target, error: &TensorCopyError) -> Vec<TensorCopy> {
        let [nearest, widest] = self.row_lengths();
        let set_last =
            |list: &mut Vec<u64>, new| list.iter_mut().rev().take(1).for_each(|it| *it = new);
        let row = self.shape.last().map_or(1, |size| *size.clamp(&1, &(1 << 32)));
        let changes: [&dyn Fn(&mut TensorCopy); 16] = [
            &|it| set_last(&mut it.box_shape, nearest),
            &|it| set_last(&mut it.box_shape, widest),
            &|it| set_last(&mut it.shape, row.next_multiple_of(widest)),
            &|it| it.box_shape.iter_mut().rev().skip(1).for_each(|n| *n = (*n / 2).clamp(1, 256)),
            &|it| it.start = None,
            &|it| it.strides = None,
            &|it| it.element_strides = None,
            &|it| it.offsets = None,
            &|it| it.reduction_op = None,
            &|it| it.fill_nan = false,
            &|it| it.swizzle_flip = false,
            &|it| it.swizzle_atom = None,
            &|it| it.swizzle = it.wide.then_some(128),
            &|it| (it.halo, it.w128) = (None, false),
            &|it| it.interleave = None,
            &|it| it.rows = None,
        ];
        let changed = changes.into_iter().map(|change| {
            let mut copy = self.clone();
            change(&mut copy);
            copy
        });
        changed.filter(|copy| copy.check(target).as_ref() != Err(error)).collect()
    }
}
