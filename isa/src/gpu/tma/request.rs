//! What a tensor copy asks of its map, and what the manual forbids it to ask (5.5, and the
//! "Restriction on Tensor Copy instructions").

use super::driver::PADDED_ROW;
use super::{Interleave, MAX_RANK, Reduction, TensorMap, TensorMapError, TmaType};
use crate::feature::{Feature, Features};
use crate::gpu::{Swizzle, TmaSwizzle};

/// A tensor copy, with the values of its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub rank: usize,
    /// Innermost dimension first.
    pub corner: [i32; MAX_RANK],
    pub traversal: Traversal,
    pub direction: Direction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traversal {
    Tiled,
    /// The rows of a gather or a scatter, each of which is a box of its own.
    FourRows([i32; 4]),
    /// With what it adds to each pixel's position.
    Im2col([u16; MAX_RANK - 2]),
    /// `.im2col::w`, or `.im2col::w::128`, which has a halo for each quarter of its pixels.
    Wide {
        halo: u16,
        offset: u16,
        in_quarters: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// With whether it says `.shared::cluster`.
    Load {
        to_cluster: bool,
    },
    Store(Option<Reduction>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Map(#[from] TensorMapError),
    #[error("the copy has {count} coordinates, but its tensor map has rank {rank}")]
    Rank { count: usize, rank: usize },
    #[error("a copy and its tensor map must both be tiled, or both im2col, or both wide im2col")]
    Mode,
    #[error("the tensor map of a gather or a scatter needs a box of one row, not {0}")]
    PickedRows(u64),
    #[error("a TMA copy must start a multiple of 16 bytes into a row, but it starts at byte {}", *bit as f64 / 8.0)]
    Start { bit: i64 },
    #[error("a TMA copy of padded elements must start at a multiple of {multiple}, not at {start}")]
    PaddedStart { start: i32, multiple: u64 },
    #[error("an im2col copy's {what} must be below {limit}, but it is {value}")]
    Im2colOperand { what: &'static str, value: u16, limit: u32 },
    #[error("a TMA store cannot start at the negative coordinate {0}")]
    NegativeStore(i32),
    #[error("TMA has no reduction {0:?} of {1:?}")]
    Reduction(Reduction, TmaType),
    #[error("{0}")]
    Forbidden(&'static str),
}

impl Request {
    /// The pixels of `.im2col::w::128`, without their halos.
    pub const WIDE_PIXELS: u64 = 128;

    /// Holds the map, and then the copy, to the rules of a chip with these `features`.
    pub fn check(&self, map: &TensorMap, features: Features) -> Result<(), RequestError> {
        let is_relaxed = map.dtype == TmaType::Padded6
            && matches!(self.direction, Direction::Store(_))
            && features.has(Feature::TmaRows96);
        let group = if is_relaxed { PADDED_ROW / 2 } else { PADDED_ROW };
        map.check_with(features, group)?;
        if self.rank != map.rank {
            return Err(RequestError::Rank { count: self.rank, rank: map.rank });
        }
        self.check_traversal(map)?;
        let (start, bit) = (self.corner[0], i64::from(self.corner[0]) * map.unit_bits() as i64);
        if map.dtype.is_padded() && start % group as i32 != 0 {
            return Err(RequestError::PaddedStart { start, multiple: group });
        }
        if bit % 128 != 0 {
            return Err(RequestError::Start { bit });
        }
        match self.direction {
            Direction::Load { to_cluster } => {
                let is_new = map.dtype.bits() < 8 || map.swizzle.atom() > 16;
                forbid(
                    is_new && to_cluster && !features.has(Feature::TmaSubBytesToCluster),
                    "on this chip, a load of 4-bit or 6-bit elements or with swizzle atoms must say `.shared::cta`",
                )?;
                forbid(
                    map.dtype.is_padded() && map.swizzle == TmaSwizzle::Atoms64,
                    "6-bit elements can be stored in the swizzle with 64-byte atoms, but not loaded",
                )
            }
            Direction::Store(reduction) => self.check_store(map, reduction),
        }
    }

    fn check_traversal(&self, map: &TensorMap) -> Result<(), RequestError> {
        let below = |what, value: u16, limit: u32| match u32::from(value) < limit {
            true => Ok(()),
            false => Err(RequestError::Im2colOperand { what, value, limit }),
        };
        match (self.traversal, map.im2col.map(|it| it.is_wide)) {
            (Traversal::Tiled, None) => Ok(()),
            (Traversal::FourRows(_), None) => match map.box_sizes[1] {
                1 => Ok(()),
                rows => Err(RequestError::PickedRows(rows)),
            },
            (Traversal::Im2col(offsets), Some(false)) => {
                let limit = 1 << (16 / map.spatial().len());
                offsets.into_iter().try_for_each(|offset| below("offset", offset, limit))
            }
            (Traversal::Wide { halo, offset, in_quarters }, Some(true)) => {
                below("halo", halo, if in_quarters { 32 } else { 512 })?;
                below("offset", offset, 32)?;
                forbid(
                    in_quarters && map.swizzle == TmaSwizzle::Bytes96,
                    "`.im2col::w::128` cannot have the 96-byte swizzle",
                )
            }
            _ => Err(RequestError::Mode),
        }
    }

    fn check_store(&self, map: &TensorMap, op: Option<Reduction>) -> Result<(), RequestError> {
        if let Some(op) = op.filter(|op| op.on(map.dtype).is_none()) {
            return Err(RequestError::Reduction(op, map.dtype));
        }
        let rows = if let Traversal::FourRows(rows) = self.traversal { rows } else { [0; 4] };
        if let Some(coordinate) = self.corner.into_iter().chain(rows).find(|&it| it < 0) {
            return Err(RequestError::NegativeStore(coordinate));
        }
        forbid(map.dtype == TmaType::Padded4, "padded 4-bit elements can only be loaded")?;
        forbid(map.swizzle == TmaSwizzle::Atoms32Flipped, "only a load can have the 8-byte flip")?;
        forbid(
            map.im2col.is_some_and(|it| {
                it.lower.iter().any(|&at| at < 0) || it.upper.iter().any(|&at| at > 0)
            }),
            "the corners of an im2col store must lie inside its tensor",
        )
    }

    /// How many rows of `map` it moves.
    pub fn rows(&self, map: &TensorMap) -> u64 {
        match self.traversal {
            Traversal::FourRows(rows) => rows.len() as u64,
            Traversal::Wide { halo, in_quarters: true, .. } => {
                Self::WIDE_PIXELS + 4 * u64::from(halo)
            }
            Traversal::Wide { halo, .. } => map.rows() + u64::from(halo),
            Traversal::Tiled | Traversal::Im2col(_) => map.rows(),
        }
    }
}

impl TensorMap {
    /// What it has whose layout no source gives.
    pub fn unknown_layout(&self) -> Option<&'static str> {
        match (self.interleave, self.swizzle) {
            (Interleave::None, _) => None,
            _ if self.dtype.is_padded() => Some("an interleaved tensor of padded elements"),
            (Interleave::Bytes16, TmaSwizzle::NONE)
            | (Interleave::Bytes32, TmaSwizzle::Chunks(Swizzle::Bytes32)) => None,
            _ => Some("an interleaved tensor whose swizzle is not as wide as its slices"),
        }
    }
}

fn forbid(holds: bool, why: &'static str) -> Result<(), RequestError> {
    if holds { Err(RequestError::Forbidden(why)) } else { Ok(()) }
}
