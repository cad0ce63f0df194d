//! Graphs of work. Only their edges order the nodes, so two branches can race.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tilesim_emulator::check::Clock;

use super::State;
use super::call::{Answer, Call, Code, Handle};
use super::events::Mark;
use super::work::{Step, Work};

/// Of graphs inside graphs, which launching recurses through.
const MAX_DEPTH: usize = 64;

#[derive(Clone)]
pub struct Node {
    pub work: Work,
    /// The call that made it.
    pub call: Call,
    pub after: Vec<Handle>,
    pub is_enabled: bool,
}

#[derive(Clone, Default)]
pub struct Graph {
    /// In the order of their creation.
    pub nodes: BTreeMap<Handle, Node>,
    /// For a clone, its node for each of the original's.
    pub clones: HashMap<Handle, Handle>,
    depth: usize,
}

/// A graph as it was when it was instantiated.
pub struct Executable {
    pub graph: Graph,
    pub flags: u64,
    /// Its launches take turns.
    latest: Clock,
}

#[derive(Default)]
pub(super) struct Graphs {
    graphs: HashMap<Handle, Graph>,
    /// The graph of each node.
    owners: HashMap<Handle, Handle>,
    executables: HashMap<Handle, Executable>,
}

impl Graph {
    /// With the nodes themselves.
    pub(super) fn ancestors(&self, mut pending: Vec<Handle>) -> HashSet<Handle> {
        let mut found = HashSet::new();
        while let Some(handle) = pending.pop() {
            if let Some(node) = self.nodes.get(&handle).filter(|_| found.insert(handle)) {
                pending.extend(&node.after);
            }
        }
        found
    }

    /// Each node after those that it depends on, and else in the order of their creation. `None` if
    /// there is a cycle.
    fn sorted(&self) -> Option<Vec<Handle>> {
        let (mut sorted, mut is_done) = (Vec::new(), HashMap::new());
        let mut pending: Vec<_> = self.nodes.keys().rev().map(|&it| (it, false)).collect();
        while let Some((handle, is_ready)) = pending.pop() {
            match is_done.get(&handle) {
                _ if is_ready => sorted.push(handle),
                Some(true) => continue,
                Some(false) => return None,
                None => {
                    pending.push((handle, true));
                    pending.extend(self.nodes[&handle].after.iter().map(|&it| (it, false)));
                }
            }
            is_done.insert(handle, is_ready);
        }
        Some(sorted)
    }

    /// For each node, the places of those that it depends on.
    pub fn topology(&self) -> Vec<Vec<usize>> {
        let places: HashMap<_, _> = self.nodes.keys().zip(0..).collect();
        self.nodes.values().map(|node| node.after.iter().map(|it| places[it]).collect()).collect()
    }
}

impl State {
    pub fn create_graph(&mut self) -> Handle {
        let handle = self.new_handle();
        self.graphs.graphs.insert(handle, Graph::default());
        handle
    }

    pub fn graph(&mut self, graph: Handle) -> Answer<&mut Graph> {
        self.graphs.graphs.get_mut(&graph).ok_or(Code::InvalidValue)
    }

    pub fn destroy_graph(&mut self, graph: Handle) -> Answer {
        if self.captures.contains_key(&graph) {
            return Err(Code::IllegalState);
        }
        let graph = self.graphs.graphs.remove(&graph).ok_or(Code::InvalidValue)?;
        graph.nodes.keys().for_each(|node| _ = self.graphs.owners.remove(node));
        Ok(())
    }

    pub fn clone_graph(&mut self, original: Handle) -> Answer<Handle> {
        let Graph { nodes, depth, .. } = self.graph(original)?.clone();
        let clones: HashMap<_, _> = nodes.keys().map(|&it| (it, self.new_handle())).collect();
        let renamed = |(handle, mut node): (Handle, Node)| {
            node.after.iter_mut().for_each(|it| *it = clones[it]);
            (clones[&handle], node)
        };
        let (nodes, handle) = (nodes.into_iter().map(renamed).collect(), self.new_handle());
        self.graphs.owners.extend(clones.values().map(|&node| (node, handle)));
        self.graphs.graphs.insert(handle, Graph { nodes, clones, depth });
        Ok(handle)
    }

    pub fn add_node(
        &mut self,
        graph: Handle,
        after: &[Handle],
        call: &Call,
        work: Work,
    ) -> Answer<Handle> {
        if let Work::Launch(launch) = &work {
            self.admit(launch, call)?;
        }
        self.insert_node(graph, after.to_vec(), call, work)
    }

    pub(super) fn insert_node(
        &mut self,
        graph: Handle,
        after: Vec<Handle>,
        call: &Call,
        work: Work,
    ) -> Answer<Handle> {
        let depth = if let Work::Graph(child) = &work { child.depth + 1 } else { 0 };
        if depth > MAX_DEPTH {
            return Err(self.lacks(format!("graphs that nest over {MAX_DEPTH} deep"), call));
        }
        let (handle, own) = (self.new_handle(), self.graph(graph)?);
        let known: HashSet<_> = after.iter().filter(|it| own.nodes.contains_key(it)).collect();
        if known.len() != after.len() {
            return Err(Code::InvalidValue);
        }
        own.depth = own.depth.max(depth);
        own.nodes.insert(handle, Node { work, call: call.clone(), after, is_enabled: true });
        self.graphs.owners.insert(handle, graph);
        Ok(handle)
    }

    pub fn owner(&self, node: Handle) -> Answer<Handle> {
        self.graphs.owners.get(&node).copied().ok_or(Code::InvalidValue)
    }

    /// A node of a graph, or its copy in an `executable`.
    pub fn node(&mut self, executable: Option<Handle>, node: Handle) -> Answer<&mut Node> {
        let graph = match executable {
            Some(handle) => &mut self.executable(handle)?.graph,
            None => self.graph(self.owner(node)?)?,
        };
        graph.nodes.get_mut(&node).ok_or(Code::InvalidValue)
    }

    /// The new work must be of the old one's kind.
    pub fn change_node(
        &mut self,
        executable: Option<Handle>,
        node: Handle,
        call: &Call,
        work: Work,
    ) -> Answer {
        if let Work::Launch(launch) = &work {
            self.admit(launch, call)?;
        }
        let node = self.node(executable, node)?;
        let is_deeper = matches!((&node.work, &work), (Work::Graph(old), Work::Graph(new)) if new.depth > old.depth);
        if std::mem::discriminant(&node.work) != std::mem::discriminant(&work) || is_deeper {
            return Err(Code::InvalidValue);
        }
        (node.work, node.call) = (work, call.clone());
        Ok(())
    }

    pub fn destroy_node(&mut self, node: Handle) -> Answer {
        let owner = self.owner(node)?;
        let nodes = &mut self.graph(owner)?.nodes;
        nodes.remove(&node);
        nodes.values_mut().for_each(|other| other.after.retain(|&it| it != node));
        self.graphs.owners.remove(&node);
        Ok(())
    }

    pub fn instantiate(&mut self, graph: Handle, flags: u64) -> Answer<Handle> {
        let (handle, graph) = (self.new_handle(), self.graph(graph)?.clone());
        graph.sorted().ok_or(Code::InvalidValue)?;
        self.graphs
            .executables
            .insert(handle, Executable { graph, flags, latest: Clock::default() });
        Ok(handle)
    }

    pub fn executable(&mut self, handle: Handle) -> Answer<&mut Executable> {
        self.graphs.executables.get_mut(&handle).ok_or(Code::InvalidValue)
    }

    pub fn destroy_executable(&mut self, handle: Handle) -> Answer {
        self.graphs.executables.remove(&handle).map(drop).ok_or(Code::InvalidValue)
    }

    pub fn launch_graph(&mut self, handle: Handle, stream: Handle, call: &Call) -> Answer {
        const AUTO_FREE_ON_LAUNCH: u64 = 1;
        self.check()?;
        if let Some((graph, _)) = self.stream(stream, call.gpu)?.capture {
            return Err(self.invalidate(graph, Code::StreamCaptureUnsupported));
        }
        let mut start = self.start_of(stream, call.gpu)?;
        let Executable { graph, flags, latest } = self.executable(handle)?;
        start.join(latest);
        let (graph, frees) = (graph.clone(), *flags & AUTO_FREE_ON_LAUNCH != 0);
        for node in graph.nodes.values() {
            match node.work {
                Work::Allocate { address, .. } if frees => self.release(address, call),
                Work::Allocate { address, .. }
                    if !self.queue.is_busy() && self.block_at(address).is_some() =>
                {
                    return Err(Code::InvalidValue);
                }
                _ => {}
            }
        }
        let place = format!("in a graph that is launched at {}", call.site).into();
        let end = self.run_graph(&graph, &start, &place)?;
        self.executable(handle)?.latest = end.clone();
        self.advance(stream, call.gpu, end)
    }

    /// Returns what comes before its end.
    fn run_graph(&mut self, graph: &Graph, start: &Clock, place: &Arc<str>) -> Answer<Clock> {
        let (mut ends, mut end) = (HashMap::new(), start.clone());
        // The kernels that may let the next one start before they end.
        let mut triggering = HashMap::new();
        for handle in graph.sorted().ok_or(Code::InvalidValue)? {
            let (Node { work, call, after, is_enabled }, mut clock) =
                (&graph.nodes[&handle], start.clone());
            after.iter().for_each(|it| clock.join(&ends[it]));
            match work {
                _ if !is_enabled => {}
                Work::Nothing => {}
                Work::Graph(child) => clock = self.run_graph(child, &clock, place)?,
                &Work::Record(event) => self.mark(event, &clock)?,
                &Work::Wait(event) => {
                    if let Mark::Recorded(recorded, _) = &self.event(event)?.mark {
                        clock.join(recorded);
                    }
                }
                _ => {
                    let epoch = self.order.place(&mut clock, None);
                    self.order.pass_time();
                    let (mut starts_early, mut overlaps) = (false, None);
                    if let Work::Launch(launch) = work {
                        let signature = &launch.function.signature;
                        triggering
                            .extend(signature.may_start_later_grids.then_some((handle, epoch)));
                        starts_early = launch.may_start_early;
                        if starts_early && !signature.may_wait_for_earlier_grids {
                            overlaps = after.iter().find_map(|it| triggering.get(it).copied());
                        }
                    }
                    let (work, call, place) = (work.clone(), call.clone(), Arc::clone(place));
                    let step = Step {
                        work,
                        call,
                        place,
                        epoch,
                        clock: clock.clone(),
                        overlaps,
                        starts_early,
                    };
                    self.enqueue(step).or_else(|code| self.stop(code))?;
                }
            }
            end.join(&clock);
            ends.insert(handle, clock);
        }
        Ok(end)
    }
}
