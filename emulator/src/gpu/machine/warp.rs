//! A warp, whose lanes at one instruction form a path, and the ways in which an instruction ends.

use tilesim_isa::gpu::{LANES, Program};

use super::{Registers, SharedPointer};
use crate::Actor;

pub enum Flow {
    Next,
    Jump(usize),
    Exit,
    /// The instruction is left for the warp's next turn.
    Yield,
    /// The instruction is tried again in the warp's next turn.
    Blocked(Wait),
    /// It went on, having found that it would have to wait for this.
    Polled(Wait),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Mbarrier {
        mbarrier: SharedPointer,
        parity: bool,
    },
    NamedBarrier(usize),
    ClusterBarrier,
    /// These lanes of the warp must come to the same instruction.
    Lanes(u32),
    /// The other warps must commit the `wgmma` group too.
    Warpgroup,
    /// The block's other warps must come to the start of the scope.
    Scope,
    TmemColumns(u32),
    /// A warp of the pair's other block must come to the same instruction.
    Peer(Collective),
    /// `setmaxnreg.inc` has asked for so many for each thread, and the block's pool allows so many.
    Registers {
        wanted: u32,
        available: u32,
    },
    /// Other clusters get their turns before this signal is sent.
    Signal,
}

/// An instruction that the blocks of a pair execute together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    Alloc,
    Dealloc,
    Relinquish,
}

impl Collective {
    pub fn opcode(self) -> &'static str {
        match self {
            Collective::Alloc => "tcgen05.alloc",
            Collective::Dealloc => "tcgen05.dealloc",
            Collective::Relinquish => "tcgen05.relinquish_alloc_permit",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    pub pc: usize,
    pub lanes: u32,
    /// What blocks it, or what it last polled in vain.
    pub wait: Option<Wait>,
    /// Whether it has had its turn in this round.
    pub rests: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Warp {
    /// Ordered by `pc`, which no two share.
    pub paths: Vec<Path>,
    /// The rank of its block in the cluster.
    pub block: usize,
    pub block_id: [u32; 3],
    /// Its number in the block.
    pub index: usize,
    pub registers: Registers,
}

impl Warp {
    pub fn new(program: &Program, block: usize, block_id: [u32; 3], index: usize) -> Warp {
        let threads = (program.shape.threads_per_block() as usize - index * LANES).min(LANES);
        let start = Path { pc: 0, lanes: u32::MAX >> (LANES - threads), wait: None, rests: false };
        Warp { paths: vec![start], block, block_id, index, registers: Registers::new(program) }
    }

    pub fn actor(&self) -> Actor {
        Actor::Warp { block: self.block_id, warp: self.index as u32 }
    }

    pub fn has_exited(&self) -> bool {
        self.paths.is_empty()
    }

    /// Joins it with the path at the same instruction, if there is one.
    pub fn add(&mut self, path: Path) {
        match self.paths.binary_search_by_key(&path.pc, |other| other.pc) {
            _ if path.lanes == 0 => {}
            Ok(at) => self.paths[at] = Path { lanes: self.paths[at].lanes | path.lanes, ..path },
            Err(at) => self.paths.insert(at, path),
        }
    }
}
