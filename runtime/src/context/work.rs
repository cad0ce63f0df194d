//! What a stream or a graph is given to do.

use std::sync::Arc;

use tilesim_emulator::check::{Clock, Epoch};

use super::State;
use super::call::{Answer, Call, Code, Handle};
use super::copies::{Copy, Fill};
use super::graph::Graph;
use super::launch::KernelLaunch;

/// It is told of the error that has stopped the chip, if any.
pub(super) type Callback = Arc<dyn Fn(Option<Code>) + Send + Sync>;

#[derive(Clone)]
pub enum Work {
    Launch(Arc<KernelLaunch>),
    Copy(Copy),
    Fill(Fill),
    Callback(Callback),
    /// Of memory whose address was [reserved](State::reserve).
    Allocate {
        address: u64,
        bytes: usize,
    },
    Free(u64),
    /// Of an event, by a graph.
    Record(Handle),
    Wait(Handle),
    Graph(Arc<Graph>),
    Nothing,
}

/// Work that has its place in the order.
pub(super) struct Step {
    pub work: Work,
    pub call: Call,
    /// Such as "on stream 1".
    pub place: Arc<str>,
    pub epoch: Epoch,
    /// All that happens before it, and itself.
    pub clock: Clock,
    /// The kernel before it, if it may start early and never waits for that one.
    pub overlaps: Option<Epoch>,
    pub starts_early: bool,
}

impl Step {
    pub fn describe(&self) -> String {
        let name = match &self.work {
            Work::Launch(launch) => &*launch.function.name,
            _ => self.call.function,
        };
        format!("`{name}` {}", self.place)
    }
}

impl State {
    /// An error means that the work was refused, and nothing has happened.
    pub(super) fn execute(&mut self, step: &Step) -> Answer {
        self.check()?;
        match &step.work {
            Work::Launch(launch) => self.run_kernel(launch, step),
            Work::Copy(copy) => self.run_copy(copy, step),
            Work::Fill(fill) => self.run_fill(fill, step),
            &Work::Allocate { address, bytes } => self.allocate_in_order(address, bytes, step),
            &Work::Free(address) => self.free_in_order(address, step),
            _ => Ok(()),
        }
    }
}
