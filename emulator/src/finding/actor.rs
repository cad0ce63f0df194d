//! Who runs a line.

use std::fmt;

use serde::Serialize;

/// Something that runs a program, as a report names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Actor {
    /// The launch itself, before any instruction or after the last.
    Launch,
    /// A warp of a GPU.
    Warp {
        /// The block's place in the grid: x, y and z.
        block: [u32; 3],
        /// Counted from 0 within the block. Each four make a warpgroup.
        warp: u32,
    },
    /// A TensorCore of a TPU.
    Core {
        /// Counted from 0 within the device.
        core: u32,
        /// Its index along each axis of the grid; empty if there is none.
        grid_step: Vec<u64>,
    },
    /// A subcore of a TPU's SparseCore.
    Subcore {
        /// The SparseCore, counted from 0 within the device.
        core: u32,
        /// The vector subcore, counted from 0. It is absent for the scalar subcore.
        subcore: Option<u32>,
    },
    /// A call of the CUDA runtime, or the work that it has put on a stream.
    Host {
        /// Such as "`cudaMemcpyAsync` on stream 1".
        work: String,
    },
    /// One of the above, where there are several devices. They count in the mesh's row-major order.
    OnDevice {
        /// Its place in the mesh.
        device: usize,
        /// Never itself an `OnDevice`.
        actor: Box<Actor>,
    },
}

impl Actor {
    /// Its device, if that is named, and what it is there.
    #[doc(hidden)]
    pub fn split(&self) -> (Option<usize>, &Actor) {
        match self {
            Actor::OnDevice { device, actor } => (Some(*device), actor),
            _ => (None, self),
        }
    }

    /// Names the device, unless that has been done.
    pub(crate) fn place_on(&mut self, device: usize) {
        if !matches!(self, Actor::OnDevice { .. }) {
            *self = Actor::OnDevice { device, actor: Box::new(self.clone()) };
        }
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Actor::Launch => f.write_str("the launch"),
            Actor::Host { work } => f.write_str(work),
            Actor::Warp { block: [x, y, z], warp } => {
                write!(f, "warp {warp} (warpgroup {}) of block ({x}, {y}, {z})", warp / 4)
            }
            Actor::Core { core, grid_step } if grid_step.is_empty() => write!(f, "core {core}"),
            Actor::Core { core, grid_step } => write!(f, "core {core} at grid step {grid_step:?}"),
            Actor::Subcore { core, subcore: Some(subcore) } => {
                write!(f, "subcore {subcore} of SparseCore {core}")
            }
            Actor::Subcore { core, .. } => write!(f, "the scalar subcore of SparseCore {core}"),
            Actor::OnDevice { device, actor } => write!(f, "{actor} on device {device}"),
        }
    }
}
