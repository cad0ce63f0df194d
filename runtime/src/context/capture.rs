//! Turns the work of streams into a graph.

use std::collections::HashSet;
use std::thread::{self, ThreadId};

use super::State;
use super::call::{Answer, Call, Code, Handle};
use super::work::Work;

/// A `cudaStreamCaptureMode`: whose calls a capture forbids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CaptureMode {
    #[default]
    Global,
    ThreadLocal,
    Relaxed,
}

pub struct CaptureStatus<'s> {
    pub graph: Handle,
    pub is_valid: bool,
    /// The nodes that the stream's next work comes after.
    pub frontier: &'s mut Vec<Handle>,
}

pub(super) struct Capture {
    origin: Handle,
    mode: CaptureMode,
    thread: ThreadId,
    is_valid: bool,
    /// The nodes that it has added, which must all be joined.
    nodes: Vec<Handle>,
    /// Those that the program has taken off a frontier, which count as joined.
    dropped: Vec<Handle>,
}

impl State {
    /// `into` is a graph and the nodes of it to start after. By default it is a new one.
    pub fn begin_capture(
        &mut self,
        stream: Handle,
        gpu: usize,
        mode: CaptureMode,
        into: Option<(Handle, Vec<Handle>)>,
    ) -> Answer {
        let origin = self.resolve(stream, gpu)?;
        if origin == Handle::legacy_stream(gpu) {
            return Err(Code::StreamCaptureUnsupported);
        }
        if self.stream(origin, gpu)?.capture.is_some() {
            return Err(Code::IllegalState);
        }
        let (graph, frontier) = into.unwrap_or_else(|| (self.create_graph(), Vec::new()));
        let earlier: HashSet<_> = self.graph(graph)?.nodes.keys().copied().collect();
        if self.captures.contains_key(&graph) || !frontier.iter().all(|it| earlier.contains(it)) {
            return Err(Code::InvalidValue);
        }
        let thread = thread::current().id();
        self.captures.insert(
            graph,
            Capture {
                origin,
                mode,
                thread,
                is_valid: true,
                nodes: Vec::new(),
                dropped: Vec::new(),
            },
        );
        self.stream(origin, gpu)?.capture = Some((graph, frontier));
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle, gpu: usize) -> Answer<Handle> {
        let (graph, frontier) =
            self.stream(stream, gpu)?.capture.clone().ok_or(Code::IllegalState)?;
        if self.captures[&graph].origin != stream {
            return Err(self.invalidate(graph, Code::StreamCaptureUnmatched));
        }
        let capture = self.close(graph).ok_or(Code::IllegalState)?;
        let built = self.graph(graph)?;
        let joined = built.ancestors([frontier, capture.dropped].concat());
        let mut nodes = capture.nodes.iter().filter(|it| built.nodes.contains_key(it));
        let code =
            if capture.mode != CaptureMode::Relaxed && capture.thread != thread::current().id() {
                Code::StreamCaptureWrongThread
            } else if !capture.is_valid {
                Code::StreamCaptureInvalidated
            } else if !nodes.all(|it| joined.contains(it)) {
                Code::StreamCaptureUnjoined
            } else {
                return Ok(graph);
            };
        self.destroy_graph(graph).and(Err(code))
    }

    fn close(&mut self, graph: Handle) -> Option<Capture> {
        for stream in self.streams.values_mut() {
            stream.capture.take_if(|it| it.0 == graph);
        }
        self.captures.remove(&graph)
    }

    /// One of its streams is gone.
    pub(super) fn abandon_capture(&mut self, graph: Handle, stream: Handle) {
        if self.captures.get(&graph).is_some_and(|it| it.origin == stream) {
            self.close(graph);
        }
    }

    pub fn capture_status(
        &mut self,
        stream: Handle,
        gpu: usize,
    ) -> Answer<Option<CaptureStatus<'_>>> {
        let handle = self.resolve(stream, gpu)?;
        if handle == Handle::legacy_stream(gpu) && self.blocking_capture(gpu).is_some() {
            return Err(Code::StreamCaptureImplicit);
        }
        let capture = self.streams.get_mut(&handle).and_then(|it| it.capture.as_mut());
        Ok(capture.map(|(graph, frontier)| CaptureStatus {
            graph: *graph,
            is_valid: self.captures[graph].is_valid,
            frontier,
        }))
    }

    pub(super) fn capture(&mut self, stream: Handle, call: &Call, work: Work) -> Answer {
        let status = self.capture_status(stream, call.gpu)?.filter(|it| it.is_valid);
        let CaptureStatus { graph, frontier, .. } = status.ok_or(Code::StreamCaptureInvalidated)?;
        let after = frontier.clone();
        let node = self.insert_node(graph, after, call, work)?;
        self.captures.entry(graph).and_modify(|it| it.nodes.push(node));
        self.stream(stream, call.gpu)?.capture = Some((graph, vec![node]));
        Ok(())
    }

    /// The stream's next work comes after `nodes`, as well as or instead of what it came after.
    pub fn extend_frontier(
        &mut self,
        stream: Handle,
        gpu: usize,
        nodes: Vec<Handle>,
        replaces: bool,
    ) -> Answer {
        let CaptureStatus { graph, frontier, .. } =
            self.capture_status(stream, gpu)?.ok_or(Code::IllegalState)?;
        let dropped = Vec::from_iter(frontier.extract_if(.., |it| replaces || nodes.contains(it)));
        frontier.extend(nodes);
        if replaces {
            self.captures.entry(graph).and_modify(|it| it.dropped.extend(dropped));
        }
        Ok(())
    }

    /// A stream waits for an event that was recorded under a capture.
    pub(super) fn join_capture(
        &mut self,
        stream: Handle,
        gpu: usize,
        graph: Handle,
        nodes: Vec<Handle>,
    ) -> Answer {
        if !self.captures.contains_key(&graph) {
            return Err(Code::InvalidValue);
        }
        if self.resolve(stream, gpu)? == Handle::legacy_stream(gpu) {
            return Err(self.invalidate(graph, Code::StreamCaptureImplicit));
        }
        let (own, frontier) = self.stream(stream, gpu)?.capture.get_or_insert((graph, Vec::new()));
        if *own != graph {
            let own = *own;
            self.invalidate(own, Code::StreamCaptureMerge);
            return Err(self.invalidate(graph, Code::StreamCaptureMerge));
        }
        frontier.extend(nodes);
        frontier.sort_unstable();
        frontier.dedup();
        Ok(())
    }

    pub(super) fn invalidate(&mut self, graph: Handle, code: Code) -> Code {
        self.captures.entry(graph).and_modify(|it| it.is_valid = false);
        code
    }

    fn blocking_capture(&self, gpu: usize) -> Option<Handle> {
        self.captures.keys().next()?;
        let blocking = self.streams.values().filter(|it| it.gpu == gpu && it.is_blocking);
        blocking.filter_map(|it| Some(it.capture.as_ref()?.0)).min()
    }

    pub(super) fn refuse_under_blocking_capture(&mut self, gpu: usize) -> Answer {
        let graph = self.blocking_capture(gpu);
        graph.map_or(Ok(()), |graph| Err(self.invalidate(graph, Code::StreamCaptureImplicit)))
    }

    /// For a call that no graph would repeat, such as `cudaMalloc`. `mode` is the calling thread's.
    pub fn refuse_under_capture(&mut self, mode: CaptureMode) -> Answer {
        let mut answer = Ok(());
        for capture in self.captures.values_mut() {
            let is_forbidden = match (mode, capture.mode) {
                (CaptureMode::Relaxed, _) | (_, CaptureMode::Relaxed) => false,
                (CaptureMode::Global, CaptureMode::Global) => true,
                _ => capture.thread == thread::current().id(),
            };
            if is_forbidden {
                (capture.is_valid, answer) = (false, Err(Code::StreamCaptureUnsupported));
            }
        }
        answer
    }
}
