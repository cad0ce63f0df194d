//! Streams, and the host's waits for them.

use std::sync::Arc;

use tilesim_emulator::check::{Clock, Epoch};

use super::State;
use super::call::{Answer, Call, Code, Handle};
use super::work::{Step, Work};

pub struct Stream {
    pub gpu: usize,
    /// Whether it takes turns with the legacy stream.
    pub is_blocking: bool,
    pub priority: i32,
    pub(super) place: Arc<str>,
    /// What its next work comes after.
    pub(super) clock: Clock,
    pub(super) latest: Option<Epoch>,
    /// Whether its latest work is a kernel that may let the next one start before it ends.
    pub(super) is_triggering: bool,
    /// The graph that it is captured into, and the nodes that its next work comes after.
    pub(super) capture: Option<(Handle, Vec<Handle>)>,
}

impl Stream {
    fn new(gpu: usize, is_blocking: bool, priority: i32, place: String) -> Stream {
        let (clock, place) = (Clock::default(), place.into());
        let (latest, capture) = (None, None);
        Stream { gpu, is_blocking, priority, place, clock, latest, is_triggering: false, capture }
    }
}

impl State {
    /// Findings call it `name`, or else by its number.
    pub fn create_stream(
        &mut self,
        gpu: usize,
        is_blocking: bool,
        priority: i32,
        name: Option<&str>,
    ) -> Handle {
        self.order.streams += 1;
        let place = match name {
            Some(name) => format!("on {name}"),
            None => format!("on stream {}", self.order.streams),
        };
        self.add_stream(gpu, is_blocking, priority, place)
    }

    pub(super) fn add_stream(
        &mut self,
        gpu: usize,
        is_blocking: bool,
        priority: i32,
        place: String,
    ) -> Handle {
        let handle = self.new_handle();
        self.streams.insert(handle, Stream::new(gpu, is_blocking, priority, place));
        handle
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Answer {
        let stream = self.streams.remove(&handle).ok_or(Code::InvalidResourceHandle)?;
        stream.capture.iter().for_each(|(graph, _)| self.abandon_capture(*graph, handle));
        Ok(())
    }

    /// The stream that a program's handle means. A framework's own count as the legacy one.
    pub(super) fn resolve(&mut self, handle: Handle, gpu: usize) -> Answer<Handle> {
        if self.streams.contains_key(&handle) {
            return Ok(handle);
        }
        if handle > Handle::LEGACY_STREAM && !self.is_guest {
            return Err(Code::InvalidResourceHandle);
        }
        let new = || Stream::new(gpu, true, 0, "on the default stream".into());
        self.streams.entry(Handle::legacy_stream(gpu)).or_insert_with(new);
        Ok(Handle::legacy_stream(gpu))
    }

    pub fn stream(&mut self, handle: Handle, gpu: usize) -> Answer<&mut Stream> {
        let handle = self.resolve(handle, gpu)?;
        self.streams.get_mut(&handle).ok_or(Code::InvalidResourceHandle)
    }

    /// All that the next work of a stream comes after. It is not being captured.
    pub(super) fn start_of(&mut self, handle: Handle, gpu: usize) -> Answer<Clock> {
        let handle = self.resolve(handle, gpu)?;
        let stream = &self.streams[&handle];
        let (mut clock, gpu, is_blocking) = (stream.clock.clone(), stream.gpu, stream.is_blocking);
        clock.join(&self.order.host);
        if handle == Handle::legacy_stream(gpu) {
            self.refuse_under_blocking_capture(gpu)?;
            clock.join(&self.order.of(gpu).blocking);
        } else if let Some(legacy) =
            self.streams.get(&Handle::legacy_stream(gpu)).filter(|_| is_blocking)
        {
            clock.join(&legacy.clock);
        }
        Ok(clock)
    }

    /// What is next on a stream comes after `clock`, which includes its [start](Self::start_of).
    pub(super) fn advance(&mut self, handle: Handle, gpu: usize, clock: Clock) -> Answer {
        let stream = self.stream(handle, gpu)?;
        (stream.clock, stream.is_triggering) = (clock.clone(), false);
        let (gpu, is_blocking) = (stream.gpu, stream.is_blocking);
        let submitted = self.order.of(gpu);
        submitted.all.join(&clock);
        if is_blocking {
            submitted.blocking.join(&clock);
        }
        Ok(())
    }

    pub fn submit(&mut self, handle: Handle, call: &Call, work: Work) -> Answer {
        self.check()?;
        if let Work::Launch(launch) = &work {
            self.flush_prints();
            if self.stream(handle, call.gpu)?.gpu != call.gpu {
                return Err(Code::InvalidResourceHandle);
            }
            self.admit(launch, call)?;
        }
        if self.stream(handle, call.gpu)?.capture.is_some() {
            return self.capture(handle, call, work);
        }
        let mut clock = self.start_of(handle, call.gpu)?;
        let &mut Stream { latest, is_triggering, .. } = self.stream(handle, call.gpu)?;
        let epoch = self.order.place(&mut clock, latest);
        self.order.pass_time();
        self.advance(handle, call.gpu, clock.clone())?;
        let launch = if let Work::Launch(launch) = &work { Some(launch) } else { None };
        let starts_early = is_triggering && launch.is_some_and(|it| it.may_start_early);
        let triggers = launch.is_some_and(|it| it.function.signature.may_start_later_grids);
        let waits = launch.is_some_and(|it| it.function.signature.may_wait_for_earlier_grids);
        let stream = self.stream(handle, call.gpu)?;
        (stream.latest, stream.is_triggering) = (Some(epoch), triggers);
        let (place, overlaps) =
            (Arc::clone(&stream.place), latest.filter(|_| starts_early && !waits));
        self.enqueue(Step { work, call: call.clone(), place, epoch, clock, overlaps, starts_early })
    }

    /// The call in progress returns only when all of `clock` has ended.
    pub(super) fn wait_for(&mut self, clock: &Clock) {
        self.awaited.get_or_insert_default().join(clock);
    }

    /// As [`Self::wait_for`] if that takes no time, and else an error.
    pub(super) fn poll(&mut self, clock: &Clock) -> Answer {
        if self.queue.holds_back(clock) {
            return Err(Code::NotReady);
        }
        self.wait_for(clock);
        Ok(())
    }

    pub fn synchronize_stream(&mut self, handle: Handle, gpu: usize, is_query: bool) -> Answer {
        if let Some((graph, _)) = self.stream(handle, gpu)?.capture {
            return Err(self.invalidate(graph, Code::StreamCaptureUnsupported));
        }
        let clock = self.start_of(handle, gpu)?;
        if is_query {
            return self.poll(&clock);
        }
        self.wait_for(&clock);
        Ok(())
    }

    pub fn synchronize_device(&mut self, gpu: usize) -> Answer {
        let all = self.order.of(gpu).all.clone();
        self.wait_for(&all);
        Ok(())
    }
}
