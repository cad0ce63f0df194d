//! Events: the order that they pass from stream to stream, and their make-believe times.

use tilesim_emulator::check::Clock;

use super::State;
use super::call::{Answer, Call, Code, Handle};
use super::work::Work;

pub(super) struct Event {
    pub gpu: usize,
    is_timed: bool,
    pub mark: Mark,
}

pub(super) enum Mark {
    Unrecorded,
    /// With its time in milliseconds.
    Recorded(Clock, f64),
    /// The graph, and the nodes that it comes after.
    Captured(Handle, Vec<Handle>),
}

impl State {
    pub fn create_event(&mut self, gpu: usize, is_timed: bool) -> Handle {
        let handle = self.new_handle();
        self.events.insert(handle, Event { gpu, is_timed, mark: Mark::Unrecorded });
        handle
    }

    pub fn destroy_event(&mut self, event: Handle) -> Answer {
        self.events.remove(&event).map(drop).ok_or(Code::InvalidResourceHandle)
    }

    pub(super) fn event(&mut self, event: Handle) -> Answer<&mut Event> {
        self.events.get_mut(&event).ok_or(Code::InvalidResourceHandle)
    }

    /// Under a capture, one that `is_external` becomes a node.
    pub fn record(
        &mut self,
        event: Handle,
        stream: Handle,
        call: &Call,
        is_external: bool,
    ) -> Answer {
        self.check()?;
        if self.event(event)?.gpu != self.stream(stream, call.gpu)?.gpu {
            return Err(Code::InvalidResourceHandle);
        }
        match self.stream(stream, call.gpu)?.capture.clone() {
            Some(_) if is_external => self.capture(stream, call, Work::Record(event)),
            Some((graph, nodes)) => {
                self.event(event)?.mark = Mark::Captured(graph, nodes);
                Ok(())
            }
            None => {
                let clock = self.start_of(stream, call.gpu)?;
                self.mark(event, &clock)?;
                self.advance(stream, call.gpu, clock)
            }
        }
    }

    pub(super) fn mark(&mut self, event: Handle, clock: &Clock) -> Answer {
        let time = self.order.read_time();
        self.event(event)?.mark = Mark::Recorded(clock.clone(), time);
        Ok(())
    }

    pub fn wait(
        &mut self,
        stream: Handle,
        event: Handle,
        call: &Call,
        is_external: bool,
    ) -> Answer {
        self.check()?;
        let capture = self.stream(stream, call.gpu)?.capture.as_ref().map(|it| it.0);
        match (&self.event(event)?.mark, capture) {
            (_, Some(_)) if is_external => self.capture(stream, call, Work::Wait(event)),
            (Mark::Unrecorded, _) => Ok(()),
            (Mark::Recorded(..), Some(graph)) => {
                Err(self.invalidate(graph, Code::StreamCaptureIsolation))
            }
            (Mark::Recorded(recorded, _), None) => {
                let recorded = recorded.clone();
                let mut clock = self.start_of(stream, call.gpu)?;
                clock.join(&recorded);
                self.advance(stream, call.gpu, clock)
            }
            (&Mark::Captured(graph, ref nodes), _) => {
                let nodes = nodes.clone();
                self.join_capture(stream, call.gpu, graph, nodes)
            }
        }
    }

    pub fn synchronize_event(&mut self, event: Handle, is_query: bool) -> Answer {
        let clock = match self.event(event)?.mark {
            Mark::Unrecorded => Clock::default(),
            Mark::Recorded(ref clock, _) => clock.clone(),
            Mark::Captured(graph, _) => return Err(self.invalidate(graph, Code::CapturedEvent)),
        };
        if is_query {
            return self.poll(&clock);
        }
        self.wait_for(&clock);
        Ok(())
    }

    /// In milliseconds.
    pub fn elapsed(&mut self, events: [Handle; 2]) -> Answer<f64> {
        let [start, end] = events.map(|handle| match self.event(handle)? {
            &mut Event { is_timed: true, mark: Mark::Recorded(_, time), .. } => {
                self.synchronize_event(handle, true).map(|()| time)
            }
            _ => Err(Code::InvalidResourceHandle),
        });
        Ok(end? - start?)
    }
}
