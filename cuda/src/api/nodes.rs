//! The nodes of graphs, by kind.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use tilesim_runtime::context::{Answer, Code, Handle, KernelLaunch, Work};

use super::copies::{self, Copy3D, Direction};
use super::launch::{self, Arguments, AttributeValue, CLUSTER, COOPERATIVE, HINTS};
use super::memory::PoolProperties;
use super::streams::{HostFunction, host_function};
use crate::boundary::{Api, api};
use crate::session::lock;
use crate::types::{Dim3, List, Out, PitchedPointer, given, require};

/// The nodes that a new one comes after.
type After = List<Handle>;

/// The arguments that `cudaGraphKernelNodeGetParams` has shown, and the pointers to them.
type Shown = (Vec<u128>, Vec<usize>);

static SHOWN: LazyLock<Mutex<HashMap<Handle, Shown>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelNode {
    kernel: usize,
    sizes: [Dim3; 2],
    shared_bytes: u32,
    arguments: Arguments,
    extra: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct FillNode {
    address: u64,
    pitch: usize,
    value: u32,
    element_bytes: u32,
    width: usize,
    height: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct HostNode(HostFunction, usize);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct AllocationNode {
    pool: PoolProperties,
    more: [u64; 11],
    bytes: usize,
    address: u64,
}

/// A `cudaGraphNodeParams`. Its kind says which of the others follows.
#[repr(C)]
pub struct AnyNode {
    kind: u32,
    reserved: [u32; 3],
    own: Own,
}

#[repr(C)]
union Own {
    kernel: KernelNode,
    /// After flags and a context.
    copy: Prefixed,
    fill: FillNode,
    host: HostNode,
    allocation: AllocationNode,
    handle: Handle,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Prefixed([u64; 2], Copy3D);

impl KernelNode {
    fn work(&self, api: &Api) -> Answer<Work> {
        if self.extra != 0 {
            return api.lacks("a kernel's parameters in `extra`");
        }
        let launch = launch::plain(
            api,
            self.kernel,
            self.sizes,
            self.shared_bytes as usize,
            self.arguments,
        )?;
        Ok(Work::Launch(launch.into()))
    }
}

impl FillNode {
    fn work(&self) -> Answer<Work> {
        let &FillNode { address, pitch, value, element_bytes, width, height } = self;
        require(matches!(element_bytes, 1 | 2 | 4))?;
        let width = width.saturating_mul(element_bytes as usize);
        let element = &value.to_le_bytes()[..element_bytes as usize];
        copies::fill(PitchedPointer { address, pitch, width, height }, [width, height, 1], element)
    }
}

impl AllocationNode {
    fn work(&mut self, api: &Api) -> Answer<Work> {
        self.pool.gpu(api).and(require(self.bytes != 0))?;
        self.address = api.call(|state, call| state.reserve(self.bytes, call))?;
        Ok(Work::Allocate { address: self.address, bytes: self.bytes })
    }
}

impl AnyNode {
    fn work(&mut self, api: &Api) -> Answer<Work> {
        // SAFETY: the program has filled in the member that goes with the kind, and any bits are valid for each.
        unsafe {
            match self.kind {
                0 => self.own.kernel.work(api),
                1 => self.own.copy.1.work(api),
                2 => self.own.fill.work(),
                3 => host_function(self.own.host.0, self.own.host.1),
                4 => child(api, self.own.handle),
                5 => Ok(Work::Nothing),
                6 => Ok(Work::Wait(self.own.handle)),
                7 => Ok(Work::Record(self.own.handle)),
                10 => self.own.allocation.work(api),
                11 => Ok(Work::Free(self.own.handle.0 as u64)),
                kind => api.lacks(format!("graph nodes of `cudaGraphNodeType` {kind}")),
            }
        }
    }
}

fn kind_of(work: &Work) -> u32 {
    match work {
        Work::Launch(_) => 0,
        Work::Copy(_) => 1,
        Work::Fill(_) => 2,
        Work::Callback(_) => 3,
        Work::Graph(_) => 4,
        Work::Nothing => 5,
        Work::Wait(_) => 6,
        Work::Record(_) => 7,
        Work::Allocate { .. } => 10,
        Work::Free(_) => 11,
    }
}

fn child(api: &Api, graph: Handle) -> Answer<Work> {
    api.state(|state| Ok(Work::Graph(Arc::new(state.graph(graph)?.clone()))))
}

pub fn check_edges(api: &Api, edges: List<u64>, count: usize) -> Answer {
    match edges.is_null() || edges.read(count)?.iter().all(|&edge| edge == 0) {
        true => Ok(()),
        false => api.lacks("programmatic edges in a graph"),
    }
}

fn add(api: &Api, node: Out<Handle>, graph: Handle, after: Vec<Handle>, work: Work) -> Answer {
    node.set_with(|| api.call(|state, call| state.add_node(graph, &after, call, work)))
}

fn work_of(api: &Api, executable: Option<Handle>, node: Handle) -> Answer<Work> {
    api.state(|state| Ok(state.node(executable, node)?.work.clone()))
}

fn launch_of(api: &Api, node: Handle) -> Answer<KernelLaunch> {
    match work_of(api, None, node)? {
        Work::Launch(launch) => Ok(KernelLaunch::clone(&launch)),
        _ => Err(Code::InvalidValue),
    }
}

/// A kernel's node keeps its attributes.
fn change(api: &Api, executable: Option<Handle>, node: Handle, mut work: Work) -> Answer {
    if let (Work::Launch(old), Work::Launch(new)) = (work_of(api, executable, node)?, &mut work) {
        let new = Arc::make_mut(new);
        (new.cluster, new.is_cooperative, new.may_start_early) =
            (old.cluster, old.is_cooperative, old.may_start_early);
    }
    api.call(|state, call| state.change_node(executable, node, call, work))
}

/// Exports the three functions of a kind of node: to add one, to change it, and to change it in an executable.
macro_rules! kind {
    ($add:ident, $set:ident, $set_executable:ident, |$api:ident, $($argument:ident: $type:ty),*| $work:expr) => {
        api!(
            fn $add($api: &Api, node: Out<Handle>, graph: Handle, after: After, count: usize $(, $argument: $type)*) -> Answer {
                add($api, node, graph, after.read(count)?, $work)
            }

            fn $set($api: &Api, node: Handle $(, $argument: $type)*) -> Answer {
                change($api, None, node, $work)
            }

            fn $set_executable($api: &Api, executable: Handle, node: Handle $(, $argument: $type)*) -> Answer {
                change($api, Some(executable), node, $work)
            }
        );
    };
}

kind!(
    cudaGraphAddKernelNode,
    cudaGraphKernelNodeSetParams,
    cudaGraphExecKernelNodeSetParams,
    |api, own: Option<&KernelNode>| given(own)?.work(api)?
);
kind!(
    cudaGraphAddMemcpyNode,
    cudaGraphMemcpyNodeSetParams,
    cudaGraphExecMemcpyNodeSetParams,
    |api, own: Option<&Copy3D>| given(own)?.work(api)?
);
kind!(
    cudaGraphAddMemcpyNode1D,
    cudaGraphMemcpyNodeSetParams1D,
    cudaGraphExecMemcpyNodeSetParams1D,
    |api, to: u64, from: u64, bytes: usize, direction: Direction| copies::linear(
        to, from, bytes, direction
    )?
);
kind!(
    cudaGraphAddMemcpyNodeToSymbol,
    cudaGraphMemcpyNodeSetParamsToSymbol,
    cudaGraphExecMemcpyNodeSetParamsToSymbol,
    |api, symbol: usize, from: u64, bytes: usize, offset: u64, direction: Direction| {
        copies::to_symbol(api, symbol, from, bytes, offset, direction)?
    }
);
kind!(
    cudaGraphAddMemcpyNodeFromSymbol,
    cudaGraphMemcpyNodeSetParamsFromSymbol,
    cudaGraphExecMemcpyNodeSetParamsFromSymbol,
    |api, to: u64, symbol: usize, bytes: usize, offset: u64, direction: Direction| {
        copies::from_symbol(api, to, symbol, bytes, offset, direction)?
    }
);
kind!(
    cudaGraphAddMemsetNode,
    cudaGraphMemsetNodeSetParams,
    cudaGraphExecMemsetNodeSetParams,
    |api, own: Option<&FillNode>| given(own)?.work()?
);
kind!(
    cudaGraphAddHostNode,
    cudaGraphHostNodeSetParams,
    cudaGraphExecHostNodeSetParams,
    |api, own: Option<&HostNode>| host_function(given(own)?.0, given(own)?.1)?
);
kind!(
    cudaGraphAddEventRecordNode,
    cudaGraphEventRecordNodeSetEvent,
    cudaGraphExecEventRecordNodeSetEvent,
    |api, event: Handle| Work::Record(event)
);
kind!(
    cudaGraphAddEventWaitNode,
    cudaGraphEventWaitNodeSetEvent,
    cudaGraphExecEventWaitNodeSetEvent,
    |api, event: Handle| Work::Wait(event)
);

api!(
    fn cudaGraphAddNode(
        api: &Api,
        node: Out<Handle>,
        graph: Handle,
        after: After,
        edges: List<u64>,
        count: usize,
        own: Option<&mut AnyNode>,
    ) -> Answer {
        check_edges(api, edges, count)?;
        add(api, node, graph, after.read(count)?, given(own)?.work(api)?)
    }

    fn cudaGraphNodeSetParams(api: &Api, node: Handle, own: Option<&mut AnyNode>) -> Answer {
        change(api, None, node, given(own)?.work(api)?)
    }

    fn cudaGraphExecNodeSetParams(
        api: &Api,
        executable: Handle,
        node: Handle,
        own: Option<&mut AnyNode>,
    ) -> Answer {
        change(api, Some(executable), node, given(own)?.work(api)?)
    }

    fn cudaGraphAddEmptyNode(
        api: &Api,
        node: Out<Handle>,
        graph: Handle,
        after: After,
        count: usize,
    ) -> Answer {
        add(api, node, graph, after.read(count)?, Work::Nothing)
    }

    fn cudaGraphAddChildGraphNode(
        api: &Api,
        node: Out<Handle>,
        graph: Handle,
        after: After,
        count: usize,
        inner: Handle,
    ) -> Answer {
        add(api, node, graph, after.read(count)?, child(api, inner)?)
    }

    fn cudaGraphExecChildGraphNodeSetParams(
        api: &Api,
        executable: Handle,
        node: Handle,
        inner: Handle,
    ) -> Answer {
        change(api, Some(executable), node, child(api, inner)?)
    }

    fn cudaGraphAddMemAllocNode(
        api: &Api,
        node: Out<Handle>,
        graph: Handle,
        after: After,
        count: usize,
        own: Option<&mut AllocationNode>,
    ) -> Answer {
        add(api, node, graph, after.read(count)?, given(own)?.work(api)?)
    }

    fn cudaGraphAddMemFreeNode(
        api: &Api,
        node: Out<Handle>,
        graph: Handle,
        after: After,
        count: usize,
        address: u64,
    ) -> Answer {
        add(api, node, graph, after.read(count)?, Work::Free(address))
    }

    fn cudaGraphNodeGetType(api: &Api, node: Handle, kind: Out<u32>) -> Answer {
        kind.set(kind_of(&work_of(api, None, node)?))
    }

    fn cudaGraphNodeSetEnabled(
        api: &Api,
        executable: Handle,
        node: Handle,
        is_enabled: u32,
    ) -> Answer {
        require(kind_of(&work_of(api, Some(executable), node)?) <= 2)?;
        api.state(|state| {
            state.node(Some(executable), node).map(|node| node.is_enabled = is_enabled != 0)
        })
    }

    fn cudaGraphNodeGetEnabled(
        api: &Api,
        executable: Handle,
        node: Handle,
        is_enabled: Out<u32>,
    ) -> Answer {
        api.state(|state| is_enabled.set(state.node(Some(executable), node)?.is_enabled.into()))
    }

    /// The arguments last until it is asked again for that node.
    fn cudaGraphKernelNodeGetParams(api: &Api, node: Handle, out: Out<KernelNode>) -> Answer {
        let launch = launch_of(api, node)?;
        let loaded = lock(&api.session.loaded);
        let kernel =
            given(loaded.functions.iter().find(|it| Arc::ptr_eq(it.1, &launch.function)))?.0.0;
        let word = |part: &[u8]| {
            u128::from_ne_bytes(std::array::from_fn(|at| part.get(at).copied().unwrap_or(0)))
        };
        let mut words: Vec<u128> = launch.parameters.chunks(16).map(word).collect();
        let start = words.as_mut_ptr().expose_provenance();
        let mut pointers: Vec<usize> =
            launch.function.signature.parameters.iter().map(|it| start + it.start).collect();
        let arguments = List::at(pointers.as_mut_ptr().cast());
        lock(&SHOWN).insert(node, (words, pointers));
        let (sizes, shared_bytes) =
            ([Dim3(launch.grid), Dim3(launch.block)], launch.shared_bytes as u32);
        out.set(KernelNode { kernel, sizes, shared_bytes, arguments, extra: 0 })
    }

    fn cudaGraphKernelNodeSetAttribute(
        api: &Api,
        node: Handle,
        id: u32,
        value: Option<&AttributeValue>,
    ) -> Answer {
        let (mut launch, value) = (launch_of(api, node)?, *given(value)?);
        launch::apply(api, &mut launch, id, value)?;
        let words = std::array::from_fn(|at| {
            u64::from(value.0[2 * at]) | u64::from(value.0[2 * at + 1]) << 32
        });
        lock(&api.session.hints).insert((node, "node", id), words);
        api.call(|state, call| state.change_node(None, node, call, Work::Launch(launch.into())))
    }

    fn cudaGraphKernelNodeGetAttribute(
        api: &Api,
        node: Handle,
        id: u32,
        value: Out<[u64; 8]>,
    ) -> Answer {
        let (launch, mut words) = (launch_of(api, node)?, [0; 8]);
        let [x, y, z] = launch.cluster.unwrap_or_default().map(u64::from);
        match id {
            COOPERATIVE => words[0] = launch.is_cooperative.into(),
            CLUSTER => (words[0], words[1]) = (x | y << 32, z),
            _ if HINTS.contains(&id) => {
                words = api.session.hint((node, "node", id)).unwrap_or_default()
            }
            _ => return Err(Code::InvalidValue),
        }
        value.set(words)
    }
);
