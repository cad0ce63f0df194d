//! Bulk asynchronous copies (9.7.9.25.4 and 9.7.9.25.5).

mod reduction;
mod tensor_map;

pub use reduction::{Reducer, Reduction};
pub use tensor_map::{
    Field, Im2col, Interleave, MAX_BOX_SIZE, MAX_RANK, TensorMap, TensorMapError, TmaType,
};

use super::register::Visitor;
use super::{Address, Reg};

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
    /// `cp.async.bulk`. With no completion, the copy joins the thread's bulk group.
    Copy {
        dst: Address,
        src: Address,
        bytes: Reg,
        completion: Option<Completion>,
    },
    /// `cp.reduce.async.bulk`: a [`TmaOp::Copy`] that combines with what it finds.
    Reduce {
        dst: Address,
        src: Address,
        bytes: Reg,
        completion: Option<Completion>,
        reducer: Reducer,
    },
    CommitGroup,
    WaitGroup {
        newest_pending: u32,
        reads_only: bool,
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
    /// With an offset for each spatial dimension.
    Im2col(Box<[Reg]>),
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
        matches!(
            self,
            TmaOp::TensorStore { reduction: Some(_), .. } | TmaOp::Reduce { completion: None, .. }
        )
    }

    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        let (address, tile, completion) = match self {
            TmaOp::TensorLoad { dst, src, completion } => (dst, Some(src), Some(completion)),
            TmaOp::TensorStore { dst, src, .. } => (src, Some(dst), None),
            TmaOp::Copy { dst, src, bytes, completion }
            | TmaOp::Reduce { dst, src, bytes, completion, .. } => {
                v.reads([&mut src.base, bytes]);
                (dst, None, completion.as_mut())
            }
            TmaOp::CommitGroup | TmaOp::WaitGroup { .. } => return v,
        };
        if let Some(Tile { tensor_map, coordinates, mode }) = tile {
            v.reads([&mut tensor_map.base]).reads(coordinates);
            match mode {
                Mode::Tiled => &mut *v,
                Mode::Im2col(offsets) => v.reads(offsets),
                Mode::FourRows(rows) => v.reads(rows),
            };
        }
        if let Some(Completion { mbarrier, multicast, .. }) = completion {
            v.reads([&mut mbarrier.base]).reads(multicast);
        }
        v.reads([&mut address.base])
    }
}
