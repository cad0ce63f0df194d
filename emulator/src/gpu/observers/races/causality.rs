//! Causality order through words of memory (PTX 8.9), as a graph.
//!
//! A vector clock for each word, over all the warps of a grid, would be far too large. So a release
//! or an acquire only adds a node, which stands for all that it can reach. The graph is searched,
//! from the newest node back, when the clocks do not order two accesses that conflict.

use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use tilesim_isa::SiteId;

use super::knowledge::{Knowledge, Passage};
use super::timelines::Own;
use crate::check::Epoch;

/// Beyond this, a new node stands for everything, which hides races but invents none.
const MAX_BYTES: usize = 512 << 20;
/// How far a join looks for one of its nodes behind the other, which lets a loop stop adding nodes.
const MAX_LOOKS: usize = 48;
/// Finished and half-finished searches are kept up to about this size.
const MAX_SEARCH_BYTES: usize = 64 << 20;

/// A node reaches only those with smaller numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Node(u32);

impl Node {
    pub const NONE: Node = Node(0);
    const EVERYTHING: Node = Node(u32::MAX);
}

/// What a warp knew, for one or more of its releases.
pub struct Snapshot {
    pub cluster: u32,
    pub warp: u32,
    pub knows: Knowledge,
}

#[derive(Clone, Copy)]
pub struct SnapshotId(u32);

/// Some lanes of a warp have released their accesses up to `time`, and what they `know` besides.
#[derive(Clone, Copy)]
pub struct Release {
    pub snapshot: SnapshotId,
    pub lanes: u32,
    pub time: u32,
    pub knows: Node,
}

#[derive(Clone, Copy)]
enum Link {
    Release(Release),
    Join(Node, Node),
    Through(Node, Passage),
}

/// What has been found behind one node so far.
#[derive(Default)]
struct Search {
    by_cluster: FxHashMap<u32, Knowledge>,
    frontier: BinaryHeap<(Node, Passage)>,
}

#[derive(Default)]
pub struct Causality {
    /// The warps of a cluster.
    warps: u32,
    links: Vec<Link>,
    snapshots: Vec<Snapshot>,
    /// By cluster. No search for it need go further back.
    first_releases: FxHashMap<u32, Node>,
    bytes: usize,
    /// The latest results, which the other lanes and warps mostly ask for too.
    last_join: ([Node; 2], Node),
    last_through: ((Node, Passage), Node),
    searches: FxHashMap<Node, Search>,
    /// For a node and a cluster, the release that a search found. It spares each block of a long
    /// chain the whole way back to the first.
    shortcuts: FxHashMap<(Node, u32), (Node, Passage)>,
    search_bytes: usize,
    /// Whether an answer has rested on [`Node::EVERYTHING`].
    pub has_guessed: bool,
    /// An access that may acquire less under another schedule, and whether any order has been found here.
    pub lucky: Option<SiteId>,
    pub has_answered: bool,
}

impl Causality {
    pub fn new(warps: u32) -> Causality {
        Causality { warps, ..Causality::default() }
    }

    pub fn bytes(&self) -> usize {
        self.bytes + self.search_bytes
    }

    /// Counts memory that refers to nodes towards the limit.
    pub fn charge(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    pub fn is_half_full(&self) -> bool {
        self.bytes > MAX_BYTES / 2
    }

    /// Once it is full, what any word is taken to carry.
    pub fn overflow(&self) -> Option<Node> {
        (self.bytes > MAX_BYTES).then_some(Node::EVERYTHING)
    }

    pub fn snapshot(&mut self, snapshot: Snapshot) -> SnapshotId {
        self.bytes += size_of::<Snapshot>() + snapshot.knows.bytes();
        self.snapshots.push(snapshot);
        SnapshotId(self.snapshots.len() as u32 - 1)
    }

    pub fn release(&mut self, release: Release) -> Node {
        let node = self.add(Link::Release(release));
        let cluster = self.snapshots[release.snapshot.0 as usize].cluster;
        self.first_releases.entry(cluster).or_insert(node);
        node
    }

    #[inline]
    pub fn join(&mut self, one: Node, other: Node) -> Node {
        let (older, newer) = (one.min(other), one.max(other));
        if older == Node::NONE || older == newer || newer == Node::EVERYTHING {
            return newer;
        }
        if self.last_join.0 != [older, newer] {
            let joined = if self.reaches(newer, older) {
                newer
            } else if self.reaches(older, newer) {
                older
            } else {
                self.add(Link::Join(older, newer))
            };
            self.last_join = ([older, newer], joined);
        }
        self.last_join.1
    }

    pub fn through(&mut self, node: Node, passage: Passage) -> Node {
        match self.link(node) {
            None => node,
            Some(Link::Through(_, earlier)) if earlier.has(passage) => node,
            _ if self.last_through.0 == (node, passage) => self.last_through.1,
            _ => {
                self.last_through = ((node, passage), self.add(Link::Through(node, passage)));
                self.last_through.1
            }
        }
    }

    /// What `answer` makes of all that `root` knows of a cluster. It is asked as more is found, until
    /// it `is_enough`.
    pub fn ask(
        &mut self,
        root: Node,
        cluster: u32,
        answer: impl Fn(&Knowledge) -> u32,
        is_enough: impl Fn(u32) -> bool,
    ) -> u32 {
        if root == Node::EVERYTHING {
            self.has_guessed = true;
            return u32::MAX;
        }
        let Some(&oldest) = self.first_releases.get(&cluster).filter(|&&it| it <= root) else {
            return 0;
        };
        if self.search_bytes > MAX_SEARCH_BYTES {
            self.searches.retain(|&other, _| other == root);
            (self.shortcuts, self.search_bytes) = Default::default();
        }
        let mut search = self.searches.remove(&root).unwrap_or_else(|| {
            self.search_bytes += 4 * size_of::<Search>();
            Search { frontier: [(root, Passage::default())].into(), ..Search::default() }
        });
        let mut found = search.by_cluster.get(&cluster).map_or(0, &answer);
        while !is_enough(found)
            && let Some(&next @ (node, passage)) =
                search.frontier.peek().filter(|it| it.0 >= oldest)
        {
            while search.frontier.peek() == Some(&next) {
                search.frontier.pop();
            }
            search.frontier.extend(self.parents(node, passage).filter(|it| it.0 != Node::NONE));
            let shortcut =
                self.shortcuts.get(&(node, cluster)).map(|it| (it.0, it.1.with(passage)));
            for release in [next].into_iter().chain(shortcut) {
                if self.learn(&mut search, release) == Some(cluster) {
                    found = answer(&search.by_cluster[&cluster]);
                    if is_enough(found) {
                        self.search_bytes += 64;
                        self.shortcuts.insert((root, cluster), release);
                    }
                }
            }
        }
        self.searches.insert(root, search);
        self.has_answered |= found != 0;
        found
    }

    /// Whether the node of `known` shows that an epoch of a cluster has been executed.
    pub fn has_executed(&mut self, known: &Knowledge, cluster: u32, epoch: Epoch) -> bool {
        known.node != Node::NONE
            && self.ask(known.node, cluster, |it| it.has_executed(epoch).into(), |it| it != 0) != 0
    }

    /// Adds a node to a search if it is a release, and returns its cluster.
    fn learn(&mut self, search: &mut Search, (node, passage): (Node, Passage)) -> Option<u32> {
        let Link::Release(Release { snapshot, lanes, time, .. }) = self.link(node)? else {
            return None;
        };
        let Snapshot { cluster, warp, ref knows } = self.snapshots[snapshot.0 as usize];
        let mut released = knows.clone();
        released.clock.include(Own::Issued.at(warp, time));
        released.include(Own::Generic.at(warp, time), lanes);
        released.fence_clocks(passage, self.warps);
        let known = search.by_cluster.entry(cluster).or_insert_with(|| {
            self.search_bytes += 2 * released.bytes();
            Knowledge::default()
        });
        if passage.has(Passage::RELAXED) {
            known.join_executed(&released);
        } else {
            known.join_clocks(&released);
        }
        Some(cluster)
    }

    fn parents(
        &self,
        node: Node,
        passage: Passage,
    ) -> impl Iterator<Item = (Node, Passage)> + use<> {
        let (nodes, passage) = match self.link(node) {
            Some(Link::Release(Release { snapshot, knows, .. })) => {
                ([self.snapshots[snapshot.0 as usize].knows.node, knows], passage)
            }
            Some(Link::Join(older, newer)) => ([older, newer], passage),
            Some(Link::Through(node, own)) => ([node, Node::NONE], passage.with(own)),
            None => ([Node::NONE; 2], passage),
        };
        nodes.into_iter().map(move |node| (node, passage))
    }

    /// Whether a quick look shows that `from` stands for all that `target` does.
    fn reaches(&self, from: Node, target: Node) -> bool {
        let core = match self.link(target) {
            Some(Link::Through(core, Passage::RELAXED)) => core,
            _ => target,
        };
        let mut pending: SmallVec<[Node; 16]> = smallvec![from];
        for _ in 0..MAX_LOOKS {
            let Some(node) = pending.pop() else { break };
            if node == target || node == core {
                return true;
            }
            let parents = self.parents(node, Passage::default());
            let strong = parents.filter(|it| it.0 >= core && !it.1.has(Passage::RELAXED));
            pending.extend(strong.map(|it| it.0));
        }
        false
    }

    fn link(&self, node: Node) -> Option<Link> {
        self.links.get((node.0 as usize).wrapping_sub(1)).copied()
    }

    fn add(&mut self, link: Link) -> Node {
        self.overflow().unwrap_or_else(|| {
            self.bytes += size_of::<Link>();
            self.links.push(link);
            Node(self.links.len() as u32)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release(graph: &mut Causality, cluster: u32, knows: Node) -> Node {
        let snapshot = graph.snapshot(Snapshot { cluster, warp: 0, knows: Knowledge::default() });
        graph.release(Release { snapshot, lanes: u32::MAX, time: 1, knows })
    }

    fn covers(graph: &mut Causality, root: Node, cluster: u32, own: Own) -> bool {
        graph.ask(root, cluster, |it| it.lanes_before(own.at(0, 1)), |lanes| lanes != 0) != 0
    }

    #[test]
    fn a_fence_covers_what_is_behind_it_and_a_relaxed_signal_nothing() {
        let graph = &mut Causality::new(1);
        let first = release(graph, 0, Node::NONE);
        let fenced = graph.through(first, Passage::GLOBAL_FENCE);
        let second = release(graph, 1, fenced);
        let relaxed = graph.through(second, Passage::RELAXED);
        assert!(covers(graph, second, 0, Own::GlobalFenced));
        assert!(!covers(graph, second, 1, Own::GlobalFenced));
        assert!(!covers(graph, relaxed, 0, Own::Generic));
        assert_eq!(graph.join(relaxed, second), second);
    }

    #[test]
    fn each_link_of_a_chain_finds_the_first_without_going_all_the_way() {
        let (graph, mut head) = (&mut Causality::new(1), Node::NONE);
        for cluster in 0..1000 {
            head = release(graph, cluster, head);
            assert!(covers(graph, head, 0, Own::Generic));
            assert!(graph.searches[&head].by_cluster.len() <= 3);
        }
    }

    #[test]
    fn a_full_graph_orders_everything_and_says_so() {
        let graph = &mut Causality::new(1);
        let early = release(graph, 0, Node::NONE);
        graph.charge(MAX_BYTES);
        let late = release(graph, 1, Node::NONE);
        assert!(!covers(graph, early, 1, Own::Generic) && !graph.has_guessed);
        assert!(covers(graph, late, 2, Own::Generic) && graph.has_guessed);
    }
}
