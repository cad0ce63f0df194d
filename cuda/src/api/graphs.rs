//! Graphs, their edges, and their executables.

use std::collections::HashSet;
use std::mem::discriminant;

use tilesim_runtime::context::{Answer, Code, Graph, Handle};

use super::nodes::check_edges;
use crate::boundary::{Api, api};
use crate::types::{List, Out, given, require};

const DEVICE_LAUNCH: u64 = 4;

/// A `cudaGraphInstantiateParams`.
#[repr(C)]
pub struct Instantiation {
    flags: u64,
    stream: Handle,
    wrong_node: Handle,
    result: u32,
}

/// A `cudaGraphExecUpdateResultInfo`.
#[repr(C)]
pub struct UpdateResult {
    result: u32,
    nodes: [Handle; 2],
}

/// A `cudaGraphEdgeData`. Zeros are a full dependency.
type EdgeData = List<u64>;

fn instantiate(api: &Api, executable: Out<Handle>, graph: Handle, flags: u64) -> Answer {
    if flags & DEVICE_LAUNCH != 0 {
        return api.lacks("graphs that a kernel launches");
    }
    require(flags < 16)?;
    executable.set_with(|| api.state(|state| state.instantiate(graph, flags)))
}

/// CUDA's way to return a list: without a place for it, only its length, and else as much as fits.
fn give(
    items: Vec<Handle>,
    list: List<Handle>,
    edges: Option<EdgeData>,
    count: Option<&mut usize>,
) -> Answer {
    let count = given(count)?;
    if !list.is_null() {
        list.write(items.iter().copied().chain(std::iter::repeat(Handle::NULL)).take(*count));
        edges.into_iter().for_each(|edges| edges.write(std::iter::repeat_n(0, *count)));
    }
    *count = if list.is_null() { items.len() } else { items.len().min(*count) };
    Ok(())
}

fn read<T>(api: &Api, graph: Handle, reader: impl FnOnce(&Graph) -> T) -> Answer<T> {
    api.state(|state| Ok(reader(state.graph(graph)?)))
}

fn change_edges(
    api: &Api,
    graph: Handle,
    [from, to]: [List<Handle>; 2],
    count: usize,
    adds: bool,
) -> Answer {
    let edges: Vec<_> = from.read(count)?.into_iter().zip(to.read(count)?).collect();
    api.state(|state| {
        let nodes = &mut state.graph(graph)?.nodes;
        let is_valid = |(from, to): &(Handle, Handle)| {
            from != to
                && nodes.contains_key(from)
                && nodes.get(to).is_some_and(|it| it.after.contains(from) != adds)
        };
        require(edges.iter().all(is_valid) && HashSet::<_>::from_iter(&edges).len() == count)?;
        for (from, to) in edges {
            let after = &mut given(nodes.get_mut(&to))?.after;
            if adds { after.push(from) } else { after.retain(|&it| it != from) }
        }
        Ok(())
    })
}

api!(
    fn cudaGraphCreate(api: &Api, graph: Out<Handle>, flags: u32) -> Answer {
        require(flags == 0)?;
        graph.set_with(|| api.state(|state| Ok(state.create_graph())))
    }

    fn cudaGraphDestroy(api: &Api, graph: Handle) -> Answer {
        api.state(|state| state.destroy_graph(graph))
    }

    fn cudaGraphClone(api: &Api, clone: Out<Handle>, graph: Handle) -> Answer {
        clone.set_with(|| api.state(|state| state.clone_graph(graph)))
    }

    fn cudaGraphNodeFindInClone(
        api: &Api,
        node: Out<Handle>,
        original: Handle,
        clone: Handle,
    ) -> Answer {
        node.set(given(read(api, clone, |graph| graph.clones.get(&original).copied())?)?)
    }

    fn cudaGraphGetNodes(
        api: &Api,
        graph: Handle,
        nodes: List<Handle>,
        count: Option<&mut usize>,
    ) -> Answer {
        give(read(api, graph, |graph| graph.nodes.keys().copied().collect())?, nodes, None, count)
    }

    fn cudaGraphGetRootNodes(
        api: &Api,
        graph: Handle,
        nodes: List<Handle>,
        count: Option<&mut usize>,
    ) -> Answer {
        let roots = |graph: &Graph| {
            graph.nodes.iter().filter(|it| it.1.after.is_empty()).map(|it| *it.0).collect()
        };
        give(read(api, graph, roots)?, nodes, None, count)
    }

    fn cudaGraphGetEdges(
        api: &Api,
        graph: Handle,
        from: List<Handle>,
        to: List<Handle>,
        edges: EdgeData,
        count: Option<&mut usize>,
    ) -> Answer {
        let pairs = |graph: &Graph| {
            graph
                .nodes
                .iter()
                .flat_map(|(&to, node)| node.after.iter().map(move |&from| (from, to)))
                .unzip()
        };
        let ((sources, targets), count) = (read(api, graph, pairs)?, given(count)?);
        give(sources, from, None, Some(&mut count.clone())).and(give(
            targets,
            to,
            Some(edges),
            Some(count),
        ))
    }

    fn cudaGraphNodeGetDependencies(
        api: &Api,
        node: Handle,
        nodes: List<Handle>,
        edges: EdgeData,
        count: Option<&mut usize>,
    ) -> Answer {
        give(
            api.state(|state| Ok(state.node(None, node)?.after.clone()))?,
            nodes,
            Some(edges),
            count,
        )
    }

    fn cudaGraphNodeGetDependentNodes(
        api: &Api,
        node: Handle,
        nodes: List<Handle>,
        edges: EdgeData,
        count: Option<&mut usize>,
    ) -> Answer {
        let later = |graph: &Graph| {
            graph.nodes.iter().filter(|it| it.1.after.contains(&node)).map(|it| *it.0).collect()
        };
        give(read(api, api.state(|state| state.owner(node))?, later)?, nodes, Some(edges), count)
    }

    fn cudaGraphNodeGetContainingGraph(api: &Api, node: Handle, graph: Out<Handle>) -> Answer {
        graph.set(api.state(|state| state.owner(node))?)
    }

    fn cudaGraphAddDependencies(
        api: &Api,
        graph: Handle,
        from: List<Handle>,
        to: List<Handle>,
        edges: EdgeData,
        count: usize,
    ) -> Answer {
        check_edges(api, edges, count)?;
        change_edges(api, graph, [from, to], count, true)
    }

    fn cudaGraphRemoveDependencies(
        api: &Api,
        graph: Handle,
        from: List<Handle>,
        to: List<Handle>,
        _: EdgeData,
        count: usize,
    ) -> Answer {
        change_edges(api, graph, [from, to], count, false)
    }

    fn cudaGraphDestroyNode(api: &Api, node: Handle) -> Answer {
        api.state(|state| state.destroy_node(node))
    }

    fn cudaGraphInstantiate(
        api: &Api,
        executable: Out<Handle>,
        graph: Handle,
        flags: u64,
    ) -> Answer {
        instantiate(api, executable, graph, flags)
    }

    fn cudaGraphInstantiateWithFlags(
        api: &Api,
        executable: Out<Handle>,
        graph: Handle,
        flags: u64,
    ) -> Answer {
        instantiate(api, executable, graph, flags)
    }

    #[also = "_ptsz"]
    fn cudaGraphInstantiateWithParams(
        api: &Api,
        executable: Out<Handle>,
        graph: Handle,
        how: Option<&mut Instantiation>,
    ) -> Answer {
        let how = given(how)?;
        let answer = instantiate(api, executable, graph, how.flags);
        (how.wrong_node, how.result) = (Handle::NULL, answer.is_err().into());
        answer
    }

    fn cudaGraphExecGetFlags(api: &Api, executable: Handle, flags: Out<u64>) -> Answer {
        const UPLOAD: u64 = 2;
        api.state(|state| flags.set(state.executable(executable)?.flags & !UPLOAD))
    }

    fn cudaGraphExecDestroy(api: &Api, executable: Handle) -> Answer {
        api.state(|state| state.destroy_executable(executable))
    }

    fn cudaGraphExecUpdate(
        api: &Api,
        executable: Handle,
        graph: Handle,
        out: Out<UpdateResult>,
    ) -> Answer {
        const TOPOLOGY_CHANGED: u32 = 2;
        const TYPE_CHANGED: u32 = 3;
        api.state(|state| {
            let new = state.graph(graph)?.clone();
            let old = &mut state.executable(executable)?.graph;
            let pairs = old.nodes.values().zip(&new.nodes);
            let changed = pairs
                .filter(|(old, new)| discriminant(&old.work) != discriminant(&new.1.work))
                .map(|it| *it.1.0)
                .next();
            let (result, node) = match changed {
                _ if old.topology() != new.topology() => (TOPOLOGY_CHANGED, Handle::NULL),
                Some(node) => (TYPE_CHANGED, node),
                None => (0, Handle::NULL),
            };
            out.set(UpdateResult { result, nodes: [node, Handle::NULL] })?;
            if result != 0 {
                return Err(Code::GraphExecUpdateFailure);
            }
            for (old, new) in old.nodes.values_mut().zip(new.nodes.into_values()) {
                (old.work, old.call) = (new.work, new.call);
            }
            Ok(())
        })
    }

    #[also = "_ptsz"]
    fn cudaGraphUpload(api: &Api, executable: Handle, stream: Handle) -> Answer {
        let stream = api.stream(stream)?;
        api.state(|state| {
            state.executable(executable).map(drop).and(state.stream(stream, api.gpu()).map(drop))
        })
    }

    #[also = "_ptsz"]
    fn cudaGraphLaunch(api: &Api, executable: Handle, stream: Handle) -> Answer {
        let stream = api.stream(stream)?;
        api.call(|state, call| state.launch_graph(executable, stream, call))
    }
);
