//! Streams, events, host callbacks and stream capture.

use std::ffi::c_int;
use std::sync::Arc;

use tilesim_runtime::context::{Answer, CaptureMode, Code, Handle, Work};

use super::device::HIGHEST_PRIORITY;
use crate::boundary::{Api, CAPTURE_MODE, api};
use crate::session::lock;
use crate::types::{List, Out, given, require};

pub type HostFunction = Option<extern "C" fn(usize)>;
type StreamCallback = Option<extern "C" fn(Handle, c_int, usize)>;

const MODES: [CaptureMode; 3] =
    [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
const DISABLE_TIMING: u32 = 2;
const EXTERNAL: u32 = 1;
/// A stream's `cudaLaunchAttributeID`s, which are all hints.
const STREAM_ATTRIBUTES: [u32; 6] = [1, 3, 8, 9, 10, 16];

fn create(api: &Api, stream: Out<Handle>, flags: u32, priority: c_int) -> Answer {
    let priority = priority.clamp(HIGHEST_PRIORITY, 0);
    require(flags < 2)?;
    stream.set_with(|| {
        api.state(|state| {
            state.check().map(|()| state.create_stream(api.gpu(), flags == 0, priority, None))
        })
    })
}

fn create_event(api: &Api, event: Out<Handle>, flags: u32) -> Answer {
    require(flags < 8)?;
    event.set_with(|| {
        api.state(|state| {
            state.check().map(|()| state.create_event(api.gpu(), flags & DISABLE_TIMING == 0))
        })
    })
}

fn record(api: &Api, event: Handle, stream: Handle, flags: u32) -> Answer {
    let stream = require(flags <= EXTERNAL).and(api.stream(stream))?;
    api.call(|state, call| state.record(event, stream, call, flags == EXTERNAL))
}

/// CUDA does not call it after an error.
pub fn host_function(function: HostFunction, data: usize) -> Answer<Work> {
    let function = given(function)?;
    Ok(Work::Callback(Arc::new(move |error| {
        if error.is_none() {
            function(data)
        }
    })))
}

fn submit(api: &Api, stream: Handle, work: Work) -> Answer {
    let stream = api.stream(stream)?;
    api.call(|state, call| state.submit(stream, call, work))
}

/// Its GPU, flags and priority, and the handle under which its hints are kept.
fn about(api: &Api, stream: Handle) -> Answer<(c_int, u32, c_int, Handle)> {
    let handle = api.stream(stream)?.max(Handle::LEGACY_STREAM);
    api.state(|state| {
        let stream = state.stream(handle, api.gpu())?;
        Ok((stream.gpu as c_int, (!stream.is_blocking).into(), stream.priority, handle))
    })
}

fn begin_capture(
    api: &Api,
    stream: Handle,
    mode: u32,
    into: Option<(Handle, Vec<Handle>)>,
) -> Answer {
    let (stream, mode) = (api.stream(stream)?, *given(MODES.get(mode as usize))?);
    api.state(|state| state.begin_capture(stream, api.gpu(), mode, into))
}

api!(
    fn cudaStreamCreate(api: &Api, stream: Out<Handle>) -> Answer {
        create(api, stream, 0, 0)
    }

    fn cudaStreamCreateWithFlags(api: &Api, stream: Out<Handle>, flags: u32) -> Answer {
        create(api, stream, flags, 0)
    }

    fn cudaStreamCreateWithPriority(
        api: &Api,
        stream: Out<Handle>,
        flags: u32,
        priority: c_int,
    ) -> Answer {
        create(api, stream, flags, priority)
    }

    fn cudaStreamDestroy(api: &Api, stream: Handle) -> Answer {
        api.state(|state| state.destroy_stream(stream))
    }

    #[also = "_ptsz"]
    fn cudaStreamGetDevice(api: &Api, stream: Handle, gpu: Out<c_int>) -> Answer {
        gpu.set(about(api, stream)?.0)
    }

    #[also = "_ptsz"]
    fn cudaStreamGetFlags(api: &Api, stream: Handle, flags: Out<u32>) -> Answer {
        flags.set(about(api, stream)?.1)
    }

    #[also = "_ptsz"]
    fn cudaStreamGetPriority(api: &Api, stream: Handle, priority: Out<c_int>) -> Answer {
        priority.set(about(api, stream)?.2)
    }

    #[also = "_ptsz"]
    fn cudaStreamGetId(api: &Api, stream: Handle, id: Out<Handle>) -> Answer {
        id.set(about(api, stream)?.3)
    }

    #[also = "_ptsz"]
    fn cudaStreamSetAttribute(
        api: &Api,
        stream: Handle,
        number: u32,
        value: Option<&[u64; 8]>,
    ) -> Answer {
        let key = (about(api, stream)?.3, "stream", number);
        require(STREAM_ATTRIBUTES.contains(&number))?;
        lock(&api.session.hints).insert(key, *given(value)?);
        Ok(())
    }

    #[also = "_ptsz"]
    fn cudaStreamGetAttribute(
        api: &Api,
        stream: Handle,
        number: u32,
        value: Out<[u64; 8]>,
    ) -> Answer {
        require(STREAM_ATTRIBUTES.contains(&number))?;
        value.set(api.session.hint((about(api, stream)?.3, "stream", number)).unwrap_or_default())
    }

    #[also = "_ptsz"]
    fn cudaStreamCopyAttributes(api: &Api, to: Handle, from: Handle) -> Answer {
        let (to, from) = (about(api, to)?.3, about(api, from)?.3);
        for number in STREAM_ATTRIBUTES {
            let value = api.session.hint((from, "stream", number)).unwrap_or_default();
            lock(&api.session.hints).insert((to, "stream", number), value);
        }
        Ok(())
    }

    #[also = "_ptsz"]
    fn cudaStreamSynchronize(api: &Api, stream: Handle) -> Answer {
        let stream = api.stream(stream)?;
        api.state(|state| state.synchronize_stream(stream, api.gpu(), false))
    }

    #[also = "_ptsz"]
    fn cudaStreamQuery(api: &Api, stream: Handle) -> Answer {
        let stream = api.stream(stream)?;
        api.state(|state| state.synchronize_stream(stream, api.gpu(), true))
    }

    #[also = "_ptsz"]
    fn cudaStreamWaitEvent(api: &Api, stream: Handle, event: Handle, flags: u32) -> Answer {
        let stream = require(flags <= EXTERNAL).and(api.stream(stream))?;
        api.call(|state, call| state.wait(stream, event, call, flags == EXTERNAL))
    }

    #[also = "_ptsz"]
    fn cudaStreamAddCallback(
        api: &Api,
        stream: Handle,
        callback: StreamCallback,
        data: usize,
        flags: u32,
    ) -> Answer {
        let callback = require(flags == 0).and(given(callback))?;
        let told = move |error: Option<Code>| {
            callback(stream, error.map_or(0, |code| code as c_int), data)
        };
        submit(api, stream, Work::Callback(Arc::new(told)))
    }

    #[also = "_ptsz"]
    fn cudaLaunchHostFunc(
        api: &Api,
        stream: Handle,
        function: HostFunction,
        data: usize,
    ) -> Answer {
        submit(api, stream, host_function(function, data)?)
    }

    #[also = "_ptsz"]
    fn cudaLaunchHostFunc_v2(
        api: &Api,
        stream: Handle,
        function: HostFunction,
        data: usize,
        _: u32,
    ) -> Answer {
        submit(api, stream, host_function(function, data)?)
    }

    fn cudaEventCreate(api: &Api, event: Out<Handle>) -> Answer {
        create_event(api, event, 0)
    }

    fn cudaEventCreateWithFlags(api: &Api, event: Out<Handle>, flags: u32) -> Answer {
        create_event(api, event, flags)
    }

    fn cudaEventDestroy(api: &Api, event: Handle) -> Answer {
        api.state(|state| state.destroy_event(event))
    }

    #[also = "_ptsz"]
    fn cudaEventRecord(api: &Api, event: Handle, stream: Handle) -> Answer {
        record(api, event, stream, 0)
    }

    #[also = "_ptsz"]
    fn cudaEventRecordWithFlags(api: &Api, event: Handle, stream: Handle, flags: u32) -> Answer {
        record(api, event, stream, flags)
    }

    fn cudaEventSynchronize(api: &Api, event: Handle) -> Answer {
        api.state(|state| state.synchronize_event(event, false))
    }

    fn cudaEventQuery(api: &Api, event: Handle) -> Answer {
        api.state(|state| state.synchronize_event(event, true))
    }

    fn cudaEventElapsedTime(
        api: &Api,
        milliseconds: Out<f32>,
        start: Handle,
        end: Handle,
    ) -> Answer {
        let elapsed = api.state(|state| state.elapsed([start, end]))?;
        api.session.say_once("time is not modelled: each launch and copy counts as 1 ms");
        milliseconds.set(elapsed as f32)
    }

    #[also = "_ptsz"]
    fn cudaStreamBeginCapture(api: &Api, stream: Handle, mode: u32) -> Answer {
        begin_capture(api, stream, mode, None)
    }

    #[also = "_ptsz"]
    fn cudaStreamBeginCaptureToGraph(
        api: &Api,
        stream: Handle,
        graph: Handle,
        after: List<Handle>,
        _: usize,
        count: usize,
        mode: u32,
    ) -> Answer {
        begin_capture(api, stream, mode, Some((graph, after.read(count)?)))
    }

    #[also = "_ptsz"]
    fn cudaStreamEndCapture(api: &Api, stream: Handle, graph: Out<Handle>) -> Answer {
        let stream = api.stream(stream)?;
        let ended = api.state(|state| state.end_capture(stream, api.gpu()));
        graph.offer(ended.unwrap_or(Handle::NULL));
        ended.map(drop)
    }

    fn cudaThreadExchangeStreamCaptureMode(_: &Api, mode: Option<&mut u32>) -> Answer {
        let mode = given(mode)?;
        *mode = CAPTURE_MODE.replace(*given(MODES.get(*mode as usize))?) as u32;
        Ok(())
    }

    #[also = "_ptsz"]
    fn cudaStreamIsCapturing(api: &Api, stream: Handle, out: Out<u32>) -> Answer {
        let stream = api.stream(stream)?;
        api.state(|state| {
            out.set(
                state.capture_status(stream, api.gpu())?.map_or(0, |it| 2 - u32::from(it.is_valid)),
            )
        })
    }

    /// The list of nodes lasts until the stream's next call, as in CUDA.
    #[also = "_ptsz"]
    fn cudaStreamGetCaptureInfo(
        api: &Api,
        stream: Handle,
        out: Out<u32>,
        id: Out<Handle>,
        graph: Out<Handle>,
        nodes: Out<*const Handle>,
        edges: Out<usize>,
        count: Out<usize>,
    ) -> Answer {
        let stream = api.stream(stream)?;
        api.state(|state| {
            let Some(status) = state.capture_status(stream, api.gpu())? else { return out.set(0) };
            id.offer(status.graph);
            graph.offer(status.graph);
            nodes.offer(status.frontier.as_ptr());
            edges.offer(0);
            count.offer(status.frontier.len());
            out.set(2 - u32::from(status.is_valid))
        })
    }

    #[also = "_ptsz"]
    fn cudaStreamUpdateCaptureDependencies(
        api: &Api,
        stream: Handle,
        nodes: List<Handle>,
        _: usize,
        count: usize,
        replaces: u32,
    ) -> Answer {
        let (stream, nodes) = (api.stream(stream)?, nodes.read(count)?);
        api.state(|state| {
            let graph = state.capture_status(stream, api.gpu())?.ok_or(Code::IllegalState)?.graph;
            require(replaces < 2 && nodes.iter().all(|&node| state.owner(node) == Ok(graph)))?;
            state.extend_frontier(stream, api.gpu(), nodes, replaces == 1)
        })
    }
);
