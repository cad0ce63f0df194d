//! Special registers (chapter 10 of the PTX manual). Those that the launch fixes are constants.

use tilesim_isa::gpu::address::{DYNAMIC_SHARED_START, RANK_SHIFT};
use tilesim_isa::gpu::alu::IntOp;
use tilesim_isa::gpu::{Op, Special};

use super::{Builder, Definition, Expression, Scalar};

/// The registers whose values are tilesim's own: a chip's come from its clocks and its placing of warps.
const STAND_INS: &[&str] = &[
    "clock",
    "clock_hi",
    "clock64",
    "globaltimer",
    "globaltimer_lo",
    "globaltimer_hi",
    "smid",
    "warpid",
];

impl Builder {
    /// A register by its name without the `%`, such as `tid.x`.
    pub fn special(&mut self, name: &str) -> Option<Scalar> {
        if STAND_INS.contains(&name) {
            self.stand_ins.mark(format!("%{name}"), self.site);
        }
        let shape = self.shape;
        let Some((name, axis)) = name.split_once('.') else {
            return Some(match name {
                "laneid" => self.index(Special::LaneId, 32),
                "cluster_ctarank" => self.cluster_rank(),
                "cluster_nctarank" => self.constant(shape.blocks_per_cluster().into(), 32),
                "dynamic_smem_size" => {
                    self.constant((shape.shared_bytes - self.static_shared_bytes).into(), 32)
                }
                "total_smem_size" => {
                    self.constant(u64::from(shape.shared_bytes).next_multiple_of(128), 32)
                }
                "is_explicit_cluster" => self.constant(
                    (self.has_explicit_cluster || shape.blocks_per_cluster() > 1).into(),
                    1,
                ),
                "nsmid" => self.constant(self.chip.multiprocessors.into(), 32),
                "nwarpid" => self.constant((self.chip.threads_per_multiprocessor / 32).into(), 32),
                "warpid" => {
                    let (warp, drift) = (self.warp_in_block()?, self.index(Special::Drift, 2));
                    self.int(IntOp::Add, warp, drift)
                }
                _ if name.starts_with("lanemask_") => self.lane_mask(&name["lanemask_".len()..])?,
                "clock" | "globaltimer_lo" => self.clock(32),
                "clock64" | "globaltimer" => self.clock(64),
                "clock_hi" | "globaltimer_hi" => self.index(Special::Drift, 2),
                "smid" => self.index(Special::Multiprocessor, u32::MAX),
                _ => return None,
            });
        };
        let axis = ["x", "y", "z"].iter().position(|known| *known == axis)?;
        let (grid, cluster, block) = (shape.grid[axis], shape.cluster[axis], shape.block[axis]);
        let mut within_grid = |op| {
            let block_id = self.index(Special::BlockId(axis as u8), grid);
            self.int_with(op, block_id, cluster.into())
        };
        Some(match name {
            "ctaid" => self.index(Special::BlockId(axis as u8), grid),
            "clusterid" => within_grid(IntOp::DivUnsigned),
            "cluster_ctaid" => within_grid(IntOp::RemUnsigned),
            "tid" => self.index(Special::ThreadId(axis as u8), block),
            "ntid" => self.constant(block.into(), 32),
            "nctaid" => self.grid_size(axis),
            "cluster_nctaid" => self.constant(cluster.into(), 32),
            "nclusterid" => {
                let blocks = self.grid_size(axis);
                self.int_with(IntOp::DivUnsigned, blocks, cluster.into())
            }
            _ => return None,
        })
    }

    /// The shared address of the block's own dynamic shared memory.
    pub fn dynamic_shared_memory(&mut self) -> Scalar {
        let rank = self.cluster_rank();
        let window = self.int_with(IntOp::ShiftLeft, rank, RANK_SHIFT.into());
        self.int_with(IntOp::Add, window, DYNAMIC_SHARED_START.into())
    }

    /// Any numbering is legal, as long as the warps of a block differ.
    fn warp_in_block(&mut self) -> Option<Scalar> {
        let mut thread = self.special("tid.z")?;
        for (axis, name) in [(1, "tid.y"), (0, "tid.x")] {
            let before = self.int_with(IntOp::Mul, thread, self.shape.block[axis].into());
            let own = self.special(name)?;
            thread = self.int(IntOp::Add, before, own);
        }
        Some(self.int_with(IntOp::DivUnsigned, thread, 32))
    }

    fn lane_mask(&mut self, relation: &str) -> Option<Scalar> {
        let (first_lanes, is_inverted) = match relation {
            "eq" => (1, false),
            "ge" | "lt" => (u32::MAX, relation == "lt"),
            "gt" | "le" => (u32::MAX - 1, relation == "le"),
            _ => return None,
        };
        let (mask, lane) = (self.constant(first_lanes.into(), 32), self.index(Special::LaneId, 32));
        let mask = self.int(IntOp::ShiftLeft, mask, lane);
        Some(if is_inverted { self.not(mask) } else { mask })
    }

    /// Every reading is a new one.
    fn clock(&mut self, bits: u32) -> Scalar {
        let reading = self.fresh(32);
        self.emit(Op::Special { dst: reading.reg, which: Special::Clock });
        self.resize(reading, bits)
    }

    fn grid_size(&mut self, axis: usize) -> Scalar {
        match self.shape.grid[axis] {
            size if self.knows_grid => self.constant(size.into(), 32),
            most => self.index(Special::GridSize(axis as u8), most + 1),
        }
    }

    fn cluster_rank(&mut self) -> Scalar {
        self.index(Special::ClusterRank, self.shape.blocks_per_cluster())
    }

    /// A special register whose values are below `count`.
    fn index(&mut self, which: Special, count: u32) -> Scalar {
        if count <= 1 {
            return self.constant(0, 32);
        }
        let definition = Definition::Opaque { bits: (count - 1).ilog2() + 1 };
        self.share(Expression::Special(which), 32, definition, |dst| Op::Special { dst, which })
    }
}
