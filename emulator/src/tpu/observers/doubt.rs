//! What keeps a run from speaking for every schedule, besides its findings.
//!
//! Only its own core takes from a semaphore, and all else adds to it. So a wait that can pass stays
//! able to, and every schedule runs the same instructions on the same values, unless a race or a
//! `semaphore_read` tells them apart. It remains to show that the order which the race check used
//! holds in every schedule, and that it has seen every access.

use tilesim_isa::{SiteId, Sites};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Doubt {
    /// With the line of the signal or DMA that could stand in for another.
    Overtaken(SiteId),
    PartlyAwaited,
    TimedRead,
    NegativeAmount,
    MergedSignals,
    LeftSignals,
    HandedOver,
    InheritedDma,
    LocalSend,
    OverlappingCopy,
    EqualWriteBacks,
    EqualWrites,
    EqualStores,
    OrderOfAtomics,
    OrderOfSums,
    UnrecordedAccess,
    WrittenScalars,
    SharedBlock,
    SharedElements,
    CarriedSignals,
    CarriedState,
    PeerOfAnyCore,
}

impl Doubt {
    pub fn sentence(self, at: &str, sites: &Sites) -> String {
        const ANY_ORDER: &str =
            "a parallel grid axis, whose indices may run on any core in any order";
        match self {
            Doubt::Overtaken(rival) => format!(
                "the wait at {at} could be satisfied by the signal or DMA at {:#} in place of another",
                sites[rival]
            ),
            Doubt::PartlyAwaited => {
                format!("the wait at {at} could pass while only a part of a DMA has landed")
            }
            Doubt::TimedRead => {
                format!("the `semaphore_read` at {at} sees a count that depends on timing")
            }
            Doubt::NegativeAmount => format!("a semaphore is given a negative amount at {at}"),
            Doubt::MergedSignals => {
                format!(
                    "so many signals from {at} were pending that the checker has merged its records of them"
                )
            }
            Doubt::LeftSignals => format!("nothing awaits the signal or DMA at {at}"),
            Doubt::HandedOver => {
                format!(
                    "the launch at {at} shares semaphores with other launches, and tilesim cannot see what XLA does to the arrays of their DMAs"
                )
            }
            Doubt::InheritedDma => {
                format!(
                    "the launch at {at} has an array on which an earlier launch's DMA is in flight"
                )
            }
            Doubt::LocalSend => {
                format!("the local DMA at {at} has a send semaphore, whose order is not checked")
            }
            Doubt::OverlappingCopy => format!("the DMA at {at} writes to its own source"),
            Doubt::EqualWriteBacks => {
                format!("write-backs of the output block at {at} overlap, and land in any order")
            }
            Doubt::EqualWrites => {
                format!("several subcores write the same values at {at}, in any order")
            }
            Doubt::EqualStores => format!(
                "iterations of a `parallel_loop` store the same values at {at}, in any order"
            ),
            Doubt::OrderOfAtomics => {
                format!("what the `fetch_and_add` at {at} returns depends on timing")
            }
            Doubt::OrderOfSums => format!("the floats at {at} are added in any order"),
            Doubt::UnrecordedAccess => {
                format!("the access at {at} to an operand that two cores share was not recorded")
            }
            Doubt::WrittenScalars => {
                format!(
                    "the launch at {at} may overwrite scalars before a core has prefetched them"
                )
            }
            Doubt::SharedBlock => format!("the output block at {at} is kept across {ANY_ORDER}"),
            Doubt::SharedElements => {
                format!("the elements used at {at} are written and shared across {ANY_ORDER}")
            }
            Doubt::CarriedSignals => {
                format!("the signal or DMA at {at} is still pending across {ANY_ORDER}")
            }
            Doubt::CarriedState => format!(
                "the random generator or matrix unit at {at} may keep its state across {ANY_ORDER}"
            ),
            Doubt::PeerOfAnyCore => {
                format!("the code at {at} signals or accesses another core from within {ANY_ORDER}")
            }
        }
    }
}
