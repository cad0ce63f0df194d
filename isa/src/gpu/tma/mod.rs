//! Bulk asynchronous copies (9.7.9.25.4 and 9.7.9.25.5).

mod description;
mod driver;
mod element;
mod reduction;
mod request;
mod tensor_map;

pub use description::{Description, DescriptionError};
pub use driver::{MAX_BOX_SIZE, TensorMapError};
pub use element::TmaType;
pub use reduction::{Reducer, Reduction};
pub use request::{Direction, Request, RequestError, Traversal};
pub use tensor_map::{Field, Im2col, Interleave, MAX_RANK, TensorMap};

use super::register::Visitor;
use super::semantics::Scope;
use super::{Address, Reg};
use crate::feature::Feature;

#[derive(Clone, Debug, PartialEq)]
pub enum TmaOp {
    /// `cp.async.bulk.tensor`, from global to shared memory.
    TensorLoad {
        dst: Address,
        src: Tile,
        completion: Completion,
    },
    /// `cp.async.bulk.tensor`, from shared to global memory, and `cp.reduce.async.bulk.tensor`.
    TensorStore {
        dst: Tile,
        src: Address,
        reduction: Option<Reduction>,
    },
    Copy(BulkCopy),
    CommitGroup,
    WaitGroup {
        newest_pending: u32,
        reads_only: bool,
    },
}

/// `cp.async.bulk` and `cp.reduce.async.bulk`, with or without `multimem`.
#[derive(Clone, Debug, PartialEq)]
pub struct BulkCopy {
    pub dst: Address,
    pub src: Address,
    pub bytes: Reg,
    pub part: Part,
    /// Without one, the copy joins the thread's bulk group.
    pub completion: Option<Completion>,
    /// Combines the data with what it finds.
    pub reducer: Option<Reducer>,
    /// Of a reduction's updates, or of all that a `.relaxed` copy does. A weak copy has none.
    pub scope: Option<Scope>,
}

impl BulkCopy {
    /// A weak copy of every byte.
    pub fn new(dst: Address, src: Address, bytes: Reg, completion: Option<Completion>) -> Self {
        BulkCopy { dst, src, bytes, part: Part::Whole, completion, reducer: None, scope: None }
    }
}

/// Which of its bytes a bulk copy takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Whole,
    /// `.cp_mask`: a bit for each byte of every 16. The others are not written.
    Masked(Reg),
    /// `.ignore_oob`: all but so many at each end. Those are written, with indeterminate values.
    Inner {
        left: Reg,
        right: Reg,
    },
}

/// A box of a tensor in global memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Tile {
    pub tensor_map: Address,
    /// The box's corner, innermost dimension first.
    pub coordinates: Box<[Reg]>,
    pub mode: Mode,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mode {
    Tiled,
    /// With an offset for each spatial dimension, or for a store none.
    Im2col(Box<[Reg]>),
    /// `.im2col::w` and `.im2col::w::128` (5.5.5).
    Wide {
        halo: Reg,
        offset: Reg,
        in_quarters: bool,
    },
    /// `.tile::gather4` and `.tile::scatter4` (5.5.3.4), with the three rows after the corner's.
    FourRows([Reg; 3]),
}

/// The mbarrier that counts a copy's bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Completion {
    pub mbarrier: Address,
    /// The blocks that each get the data and the signal, as a mask of ranks.
    pub multicast: Option<Reg>,
    /// `.cta_group::2`: the mbarrier may be in the peer of the block that gets the data.
    pub paired: bool,
}

impl TmaOp {
    /// Whether several blocks may update the same global memory through this instruction.
    pub fn may_communicate(&self) -> bool {
        match self {
            TmaOp::TensorStore { reduction, .. } => reduction.is_some(),
            TmaOp::Copy(copy) if copy.reducer.is_some() => copy.completion.is_none(),
            TmaOp::Copy(copy) => copy.scope.is_some(),
            _ => false,
        }
    }

    pub(super) fn requires(&self) -> Feature {
        match self {
            TmaOp::TensorLoad { src, .. } => match src.mode {
                Mode::FourRows(_) => Feature::TmaGather,
                Mode::Wide { .. } => Feature::TmaSubBytes,
                Mode::Tiled | Mode::Im2col(_) => Feature::Tma,
            },
            TmaOp::TensorStore { dst: Tile { mode: Mode::FourRows(_), .. }, .. } => {
                Feature::TmaScatter
            }
            TmaOp::Copy(BulkCopy { part: Part::Masked(_), .. }) => Feature::BulkStore,
            _ => Feature::Tma,
        }
    }

    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        let (address, tile, completion) = match self {
            TmaOp::TensorLoad { dst, src, completion } => (dst, Some(src), Some(completion)),
            TmaOp::TensorStore { dst, src, .. } => (src, Some(dst), None),
            TmaOp::Copy(BulkCopy { dst, src, bytes, part, completion, .. }) => {
                v.reads([&mut src.base, bytes]);
                match part {
                    Part::Whole => &mut *v,
                    Part::Masked(mask) => v.reads([mask]),
                    Part::Inner { left, right } => v.reads([left, right]),
                };
                (dst, None, completion.as_mut())
            }
            TmaOp::CommitGroup | TmaOp::WaitGroup { .. } => return v,
        };
        if let Some(Tile { tensor_map, coordinates, mode }) = tile {
            v.reads([&mut tensor_map.base]).reads(coordinates);
            match mode {
                Mode::Tiled => &mut *v,
                Mode::Im2col(offsets) => v.reads(offsets),
                Mode::Wide { halo, offset, .. } => v.reads([halo, offset]),
                Mode::FourRows(rows) => v.reads(rows),
            };
        }
        if let Some(Completion { mbarrier, multicast, .. }) = completion {
            v.reads([&mut mbarrier.base]).reads(multicast);
        }
        v.reads([&mut address.base])
    }
}
