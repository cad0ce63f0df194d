//! The clusters that have not started, and `clusterlaunchcontrol.try_cancel`, which takes one over.

use std::collections::VecDeque;

use tilesim_isa::gpu::Address;

use super::{Port, mbarrier};
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Access, Issue, Route, SharedPointer, block_id};
use crate::{Fault, Kind};

/// Clusters that start when a place on the chip comes free, unless they are cancelled first.
pub struct Backlog {
    /// These come first, and have lower numbers than the rest.
    chosen: VecDeque<u64>,
    rest: std::iter::StepBy<std::ops::Range<u64>>,
}

impl Backlog {
    /// All the clusters. `chosen` has those below some number, in any order.
    pub fn common(chosen: Vec<u64>, clusters: u64) -> Backlog {
        Backlog { rest: (chosen.len() as u64..clusters).step_by(1), chosen: chosen.into() }
    }

    /// One place's share of those that do not fit the `places`. `rotation` changes who gets which.
    pub fn dealt(place: u64, places: u64, clusters: u64, rotation: u64) -> Backlog {
        let first = places + (place + rotation % places) % places;
        Backlog { chosen: VecDeque::new(), rest: (first..clusters).step_by(places as usize) }
    }

    pub fn remaining(&self) -> usize {
        self.chosen.len() + self.rest.size_hint().0
    }

    /// The first and the last that remain.
    pub fn ends(&self) -> Option<[u64; 2]> {
        let last = self.rest.clone().nth(self.rest.size_hint().0.saturating_sub(1));
        let ends = self.chosen.iter().copied().chain(self.rest.clone().next()).chain(last);
        Some([ends.clone().min()?, ends.max()?])
    }

    /// From now on, they start in their natural order.
    pub fn sort(&mut self) {
        self.chosen.make_contiguous().sort_unstable();
    }

    pub fn next(&mut self) -> Option<u64> {
        self.chosen.pop_front().or_else(|| self.rest.next())
    }
}

const RESPONSE_BYTES: u32 = 16;

/// An answer to `try_cancel` that is on its way to one block.
///
/// Unlike a copy's data, it lands only once the cluster has had time to do all else: the work
/// scheduler is far away. JAX 0.11.2's collective matmul asks twice per mbarrier phase, and
/// relies on the phase's arrivals coming first.
struct Response {
    by: Access,
    to: SharedPointer,
    mbarrier: SharedPointer,
    /// The first block of the cancelled cluster.
    cancelled: Option<[u32; 3]>,
}

/// Oldest first.
#[derive(Default)]
pub struct Responses(VecDeque<Response>);

impl Responses {
    pub fn in_flight(&self) -> usize {
        self.0.len()
    }

    pub fn try_cancel(
        &mut self,
        [to, mbarrier]: [&Address; 2],
        multicast: bool,
        warp: &Issue,
        port: &mut Port<impl Observer>,
        backlog: &mut Backlog,
    ) -> Result<(), Fault> {
        for lane in warp.lanes() {
            let to = port
                .shared_pointer(warp, to, lane)?
                .aligned(RESPONSE_BYTES, "a `try_cancel` response")?;
            let mbarrier = port.shared_pointer(warp, mbarrier, lane)?;
            let cancelled = backlog.next().map(|id| block_id(&port.program.shape, id, 0));
            for block in if multicast { 0..port.blocks() } else { warp.block..warp.block + 1 } {
                let [to, mbarrier] = [to, mbarrier].map(|at| SharedPointer { block, ..at });
                let collides = |other: &Response| {
                    (other.to.block, other.to.offset) == (block, to.offset)
                        && other.cancelled != cancelled
                };
                if self.0.iter().any(collides) {
                    let message = "two different `try_cancel` responses are on their way to one place, so a cancelled cluster's work is lost";
                    return Err(Fault::new(Kind::Race, message));
                }
                let by = warp.access(Route::counted_by(mbarrier));
                self.0.push_back(Response { by, to, mbarrier, cancelled });
                port.emit(Event::ResponseRequested { warp: warp.actor });
            }
        }
        Ok(())
    }

    /// A fault comes with the request that it belongs to.
    pub fn land(&mut self, port: &mut Port<impl Observer>) -> Result<(), (Access, Fault)> {
        for Response { by, to, mbarrier, cancelled } in self.0.drain(..) {
            let words = cancelled.map_or([0; 4], |[x, y, z]| [x, y, z, 1]).map(u32::to_le_bytes);
            port.emit(Event::ResponseLanding { warp: by.actor });
            port.write(by, to.into(), words.as_flattened())
                .and_then(|()| mbarrier::complete_bytes(port, by, mbarrier, RESPONSE_BYTES))
                .map_err(|fault| (by, fault))?;
            port.emit(Event::ResponseLanded { warp: by.actor });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cluster_is_dealt_once_whatever_the_seed() {
        for (clusters, places, seed) in [(3, 3, 5), (10, 4, 0), (10, 4, 3), (11, 1, u64::MAX)] {
            let shares =
                (0..places).flat_map(|place| Backlog::dealt(place, places, clusters, seed).rest);
            let mut dealt: Vec<u64> = shares.collect();
            dealt.sort_unstable();
            assert_eq!(dealt, Vec::from_iter(places..clusters));
        }
    }
}
