//! The staging registers and result FIFOs of the matrix units, for kernels that drive them.

use std::collections::{BTreeMap, VecDeque};

use tilesim_isa::SiteId;
use tilesim_isa::tpu::MxuQueue;

use crate::{Fault, Kind};

/// Far more results than any chip's FIFO holds. How many that is has not been published.
const MAX_LANES: usize = 1 << 22;

#[derive(Default)]
pub(in crate::tpu) struct MatrixUnits(BTreeMap<MxuQueue, Contents>);

struct Contents {
    lanes: VecDeque<u32>,
    last_push: SiteId,
}

impl MatrixUnits {
    pub fn push(&mut self, queue: MxuQueue, site: SiteId, lanes: &[u32]) -> Result<(), Fault> {
        let contents =
            self.0.entry(queue).or_insert(Contents { lanes: VecDeque::new(), last_push: site });
        match queue {
            MxuQueue::Loaded { .. } => contents.lanes.clear(),
            MxuQueue::Staged { .. } if !contents.lanes.is_empty() => {
                return Err(misuse(format!("{} already holds a right operand", name(queue))));
            }
            _ if contents.lanes.len() > MAX_LANES => {
                return Err(misuse(format!("{} is full", name(queue))));
            }
            _ => {}
        }
        contents.lanes.extend(lanes);
        contents.last_push = site;
        Ok(())
    }

    pub fn pop(&mut self, queue: MxuQueue, lanes: &mut [u32]) -> Result<(), Fault> {
        let Some(contents) = self.0.get_mut(&queue).filter(|it| it.lanes.len() >= lanes.len())
        else {
            let fault = misuse(format!("{} does not hold what is taken from it", name(queue)));
            return Err(match queue {
                MxuQueue::Results { .. } => fault.with_note(
                    "the TPU compiler says: Cannot schedule FIFO pop instruction when the FIFO is empty",
                ),
                _ => fault.with_help("call `pltpu.matmul_push_rhs` first, and pass `load_staged_rhs`"),
            });
        };
        lanes.iter_mut().zip(&contents.lanes).for_each(|(lane, &value)| *lane = value);
        if !matches!(queue, MxuQueue::Loaded { .. }) {
            contents.lanes.drain(..lanes.len());
        }
        Ok(())
    }

    /// What a kernel must not leave behind, and the line that put it there.
    pub fn leftover(&self) -> Option<(Fault, SiteId)> {
        let mut queues = self.0.iter().filter(|entry| !matches!(entry.0, MxuQueue::Loaded { .. }));
        let (&queue, contents) = queues.find(|entry| !entry.1.lanes.is_empty())?;
        Some((misuse(format!("the kernel ends with data in {}", name(queue))), contents.last_push))
    }
}

fn misuse(message: String) -> Fault {
    Fault::new(Kind::IllegalInstruction, message)
}

fn name(queue: MxuQueue) -> String {
    match queue {
        MxuQueue::Staged { unit, register } => format!("staging register {register} of MXU {unit}"),
        MxuQueue::Loaded { unit } => format!("MXU {unit}"),
        MxuQueue::Results { unit } => format!("the result FIFO of MXU {unit}"),
    }
}
