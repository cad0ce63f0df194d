//! What all clusters of one device have in common.

use tilesim_isa::gpu::Program;

use super::limits;
use crate::gpu::observers::Setup;
use crate::gpu::units::Alu;
use crate::{Options, Stop};

/// The most clusters that `Options::resident_clusters` can ask for.
const MAX_RESIDENT: usize = 1 << 16;
const MAX_UNPUBLISHED_BYTES: u64 = 1 << 20;
/// About what one step adds to a log of accesses.
const BYTES_PER_STEP: u64 = 32;

pub struct Grid<'a> {
    pub program: &'a Program,
    pub options: &'a Options,
    pub alu: Alu<'a>,
    pub observers: Setup<'a>,
    /// Whether any cluster of the launch may synchronise with another through global memory.
    pub synchronizes: bool,
    /// Whether they run side by side all the same, and log their atomics.
    pub defers: bool,
    pub clusters: u64,
    /// How many of them are resident at once.
    pub places: u64,
    /// A turn ends once this much waits to be published. Under a low step limit it is less, so that
    /// one round of turns does not take many times as long as the limit allows one cluster.
    pub unpublished_bytes: usize,
}

impl<'a> Grid<'a> {
    pub fn new(
        program: &'a Program,
        options: &'a Options,
        synchronizes: bool,
    ) -> Result<Self, Stop> {
        let shape = program.shape;
        let clusters: u64 =
            (0..3).map(|axis| u64::from(shape.grid[axis] / shape.cluster[axis])).product();
        let room = options
            .resident_clusters
            .filter(|_| !program.residency.is_cooperative)
            .map_or_else(|| limits::resident_clusters(program), |count| count.get() as usize);
        let wanted = clusters.min(room.min(MAX_RESIDENT) as u64);
        let places = limits::affordable(program, wanted, synchronizes)?;
        let share = (options.step_limit() / places.max(1)).saturating_mul(BYTES_PER_STEP);
        let unpublished_bytes = share.min(MAX_UNPUBLISHED_BYTES) as usize;
        let observers = Setup::new(program, options, places == clusters);
        let alu = Alu::new(&program.instructions);
        Ok(Grid {
            alu,
            program,
            options,
            observers,
            synchronizes,
            defers: false,
            clusters,
            places,
            unpublished_bytes,
        })
    }

    /// Whether a cluster that has run so many steps may still have turns by priority. They prolong a
    /// loop that waits and has effects, which must not reach the step limit for that.
    pub fn may_favour(&self, steps: u64) -> bool {
        steps < self.options.step_limit() / 16
    }
}
