//! Special registers (chapter 10 of the PTX manual). Those that the launch fixes are constants.

use tilesim_isa::gpu::address::{DYNAMIC_SHARED_START, GROUPS_SCRATCH, RANK_SHIFT};
use tilesim_isa::gpu::alu::IntOp;
use tilesim_isa::gpu::{Op, Special};

use super::{Builder, Definition, Expression, Scalar};
use crate::ptx::element_number;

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
/// Those that are vectors of four, whose last element is 0.
pub const VECTORS: [&str; 8] = [
    "tid",
    "ntid",
    "ctaid",
    "nctaid",
    "clusterid",
    "nclusterid",
    "cluster_ctaid",
    "cluster_nctaid",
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
                "total_smem_size" | "aggr_smem_size" => {
                    let reserved = if name == "aggr_smem_size" { DYNAMIC_SHARED_START } else { 0 };
                    let bytes = u64::from(shape.shared_bytes) + u64::from(reserved);
                    self.constant(bytes.next_multiple_of(128), 32)
                }
                "envreg1" | "envreg2" => {
                    self.word(Special::GridWorkspace { is_high: name == "envreg1" })
                }
                "current_graph_exec" => self.constant(0, 64),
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
                "smid" => self.word(Special::Multiprocessor),
                _ => self.drivers_register(name)?,
            });
        };
        let axis = element_number(axis).filter(|_| VECTORS.contains(&name))?;
        if axis == 3 {
            return Some(self.constant(0, 32));
        }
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

    /// One whose value the driver or a profiler chooses, and so is a stand-in.
    fn drivers_register(&mut self, name: &str) -> Option<Scalar> {
        let is_numbered = |name: &str, stem: &str, count: u32| {
            name.strip_prefix(stem)
                .is_some_and(|number| (0..count).any(|it| it.to_string() == number))
        };
        let value = match name.strip_prefix("reserved_smem_offset_") {
            Some("begin" | "0") => self.constant(0, 32),
            Some("end") => self.constant(GROUPS_SCRATCH.end.into(), 32),
            Some("cap") => self.constant(DYNAMIC_SHARED_START.into(), 32),
            Some("1") => {
                let start = self.dynamic_shared_memory();
                self.int_with(
                    IntOp::Sub,
                    start,
                    (DYNAMIC_SHARED_START - GROUPS_SCRATCH.start).into(),
                )
            }
            _ if name == "gridid" => {
                let drift = self.index(Special::Drift, 2);
                self.int_with(IntOp::Add, drift, 1)
            }
            _ if is_numbered(name.strip_suffix("_64").unwrap_or(name), "pm", 8) => {
                self.index(Special::Drift, 2)
            }
            _ if is_numbered(name, "envreg", 32) => self.constant(0, 32),
            _ => return None,
        };
        self.stand_ins.mark(format!("%{name}"), self.site);
        Some(value)
    }

    fn word(&mut self, which: Special) -> Scalar {
        self.index(which, u32::MAX)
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
