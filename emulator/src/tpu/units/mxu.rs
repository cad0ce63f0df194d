//! The staging registers, result FIFOs and accumulators of the matrix units, for kernels that drive them.

use std::collections::{BTreeMap, VecDeque};

use tilesim_isa::SiteId;
use tilesim_isa::number::Dtype;
use tilesim_isa::tpu::MxuQueue;

use crate::{Fault, Kind};

/// Far more results than any chip's FIFO holds. How many that is has not been published.
const MAX_LANES: usize = 1 << 22;

#[derive(Default)]
pub(in crate::tpu) struct MatrixUnits(BTreeMap<MxuQueue, Contents>);

struct Contents {
    lanes: VecDeque<u32>,
    format: Dtype,
    last_push: SiteId,
}

impl Contents {
    /// What a chip makes of the bits of another format is not published.
    fn require(&self, format: Dtype, queue: MxuQueue) -> Result<(), Fault> {
        if self.format == format {
            return Ok(());
        }
        Err(Fault::unsupported(format!("{} in {} as {format}", self.format, name(queue))))
    }
}

impl MatrixUnits {
    pub fn push(
        &mut self,
        queue: MxuQueue,
        format: Dtype,
        site: SiteId,
        lanes: &[u32],
    ) -> Result<(), Fault> {
        for (queue, part) in queue.parts(lanes.len()) {
            let empty = Contents { lanes: VecDeque::new(), format, last_push: site };
            let contents = self.0.entry(queue).or_insert(empty);
            match queue {
                _ if contents.lanes.is_empty() => {}
                MxuQueue::Loaded { .. } | MxuQueue::Accumulator { .. } => contents.lanes.clear(),
                MxuQueue::Staged { .. } => {
                    let message = format!("{} already holds a right operand", name(queue));
                    return Err(misuse(message)
                        .with_help("first load that operand with `load_staged_rhs`, or use another staging register"));
                }
                MxuQueue::Results { .. } if contents.lanes.len() > MAX_LANES => {
                    return Err(misuse(format!("{} is full", name(queue))));
                }
                MxuQueue::Results { .. } => contents.require(format, queue)?,
            }
            contents.lanes.extend(&lanes[part]);
            (contents.format, contents.last_push) = (format, site);
        }
        Ok(())
    }

    pub fn pop(&mut self, queue: MxuQueue, format: Dtype, lanes: &mut [u32]) -> Result<(), Fault> {
        for (queue, part) in queue.parts(lanes.len()) {
            let lanes = &mut lanes[part];
            let Some(contents) = self.0.get_mut(&queue).filter(|it| !it.lanes.is_empty()) else {
                match queue {
                    MxuQueue::Accumulator { .. } => lanes.fill(0),
                    _ => return Err(lack(queue)),
                }
                continue;
            };
            contents.require(format, queue)?;
            if contents.lanes.len() < lanes.len() {
                return Err(lack(queue));
            }
            lanes.iter_mut().zip(&contents.lanes).for_each(|(lane, &value)| *lane = value);
            if !matches!(queue, MxuQueue::Loaded { .. }) {
                contents.lanes.drain(..lanes.len());
            }
        }
        Ok(())
    }

    /// What a kernel must not leave behind, and the line that put it there.
    pub fn leftover(&self) -> Option<(Fault, SiteId)> {
        let mut queues = self.0.iter().filter(|entry| !matches!(entry.0, MxuQueue::Loaded { .. }));
        let (&queue, contents) = queues.find(|entry| !entry.1.lanes.is_empty())?;
        let fault = misuse(format!("the kernel ends with data in {}", name(queue)))
            .with_note("the next kernel expects it to be empty")
            .with_help(match queue {
                MxuQueue::Staged { .. } => "load every right operand with `load_staged_rhs`",
                _ => "pop every result, on every path",
            });
        Some((fault, contents.last_push))
    }
}

fn lack(queue: MxuQueue) -> Fault {
    let fault =
        misuse(format!("{} does not hold the data that this operation takes from it", name(queue)));
    match queue {
        MxuQueue::Results { .. } => fault.with_note(
            "the TPU compiler says: Cannot schedule FIFO pop instruction when the FIFO is empty",
        ),
        _ => fault.with_help("call `pltpu.matmul_push_rhs` first, and pass `load_staged_rhs`"),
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
        MxuQueue::Accumulator { unit, address } => {
            format!("the accumulator at address {address} of MXU {unit}")
        }
    }
}
