//! The order in which a function's basic blocks are emitted, and which of them dominate which.
//!
//! A block comes after all that lead to it, loops aside, and a loop's blocks stay together. Lanes that
//! are furthest behind run first, so this order makes them meet again as early as they can. The
//! allocator of slots relies on it too.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Bounds the search for loops, which only improves the order.
const MAX_LOOP_WORK: usize = 1 << 24;

pub(super) struct Flow {
    /// The blocks that can be reached from block 0.
    pub order: Vec<usize>,
    /// By block, its place in `order`.
    pub rank: Vec<usize>,
    /// By block, the numbers of all that it dominates. Its own is the first.
    subtrees: Vec<std::ops::Range<usize>>,
}

impl Flow {
    pub fn new(successors: &[Vec<usize>]) -> Flow {
        let (forward, backward) = predecessors(successors);
        let depths = loop_depths(&forward, &backward);
        let mut awaited: Vec<usize> = forward.iter().map(Vec::len).collect();
        let (mut ready, mut order) = (BinaryHeap::from([(0, Reverse(0))]), Vec::new());
        let mut rank = vec![usize::MAX; successors.len()];
        while let Some((_, Reverse(block))) = ready.pop() {
            rank[block] = order.len();
            order.push(block);
            for &next in successors[block].iter().filter(|&&next| rank[next] == usize::MAX) {
                awaited[next] -= 1;
                ready.extend((awaited[next] == 0).then_some((depths[next], Reverse(next))));
            }
        }
        let dominators = immediate_dominators(&order, &rank, &forward, &backward);
        let mut sizes = vec![1; successors.len()];
        order[1..].iter().rev().for_each(|&block| sizes[dominators[block]] += sizes[block]);
        let (mut subtrees, mut free) =
            (vec![0..sizes[0]; successors.len()], vec![1; successors.len()]);
        for &block in &order[1..] {
            let start = free[dominators[block]];
            (subtrees[block], free[block]) = (start..start + sizes[block], start + 1);
            free[dominators[block]] += sizes[block];
        }
        Flow { order, rank, subtrees }
    }

    pub fn dominates(&self, block: usize, other: usize) -> bool {
        self.subtrees[block].contains(&self.subtrees[other].start)
    }
}

type Edges = Vec<Vec<usize>>;

/// By block: where it is entered from, and where from within a loop that it heads.
fn predecessors(successors: &[Vec<usize>]) -> (Edges, Edges) {
    let (mut forward, mut backward) =
        (vec![Vec::new(); successors.len()], vec![Vec::new(); successors.len()]);
    let (mut is_open, mut path) = (vec![None; successors.len()], vec![(0, 0)]);
    is_open[0] = Some(true);
    while let Some((block, done)) = path.pop() {
        let Some(&next) = successors[block].get(done) else {
            is_open[block] = Some(false);
            continue;
        };
        path.push((block, done + 1));
        let edges = if is_open[next] == Some(true) { &mut backward } else { &mut forward };
        edges[next].push(block);
        if is_open[next].is_none() {
            is_open[next] = Some(true);
            path.push((next, 0));
        }
    }
    (forward, backward)
}

fn loop_depths(forward: &Edges, backward: &Edges) -> Vec<u32> {
    let (mut depths, mut last_head, mut work) =
        (vec![0; forward.len()], vec![usize::MAX; forward.len()], 0);
    for head in (0..forward.len()).filter(|&head| !backward[head].is_empty()) {
        let mut pending = backward[head].clone();
        (depths[head], last_head[head]) = (depths[head] + 1, head);
        while let Some(block) = pending.pop().filter(|_| work < MAX_LOOP_WORK) {
            work += 1;
            if std::mem::replace(&mut last_head[block], head) != head {
                depths[block] += 1;
                pending.extend(forward[block].iter().chain(&backward[block]));
            }
        }
    }
    depths
}

/// Cooper, Harvey and Kennedy, "A Simple, Fast Dominance Algorithm" (2001).
fn immediate_dominators(
    order: &[usize],
    rank: &[usize],
    forward: &Edges,
    backward: &Edges,
) -> Vec<usize> {
    let (mut dominators, mut has_changed) = (vec![usize::MAX; rank.len()], true);
    dominators[0] = 0;
    // With the latest first, a block that many lead to climbs the tree once, and not once for each.
    let mut all: Edges = forward.iter().zip(backward).map(|(a, b)| [&a[..], b].concat()).collect();
    all.iter_mut().for_each(|edges| edges.sort_unstable_by_key(|&from| Reverse(rank[from])));
    while std::mem::take(&mut has_changed) {
        for &block in &order[1..] {
            let known = all[block].iter().copied();
            let common =
                known.filter(|&from| dominators[from] != usize::MAX).reduce(|mut a, mut b| {
                    while a != b {
                        let later = if rank[a] > rank[b] { &mut a } else { &mut b };
                        *later = dominators[*later];
                    }
                    a
                });
            let common = common.unwrap_or_default();
            has_changed |= std::mem::replace(&mut dominators[block], common) != common;
        }
    }
    dominators
}

#[cfg(test)]
mod tests {
    use super::Flow;

    #[test]
    fn a_loops_exit_comes_after_its_body_wherever_the_text_has_it() {
        // 1 heads a loop with the body 3, and 2 is its exit. Nothing leads to 4.
        let flow = Flow::new(&[vec![1], vec![2, 3], vec![], vec![1], vec![2]]);
        assert_eq!(flow.order, [0, 1, 3, 2]);
        assert!(flow.dominates(1, 2) && flow.dominates(1, 3) && !flow.dominates(3, 2));
    }

    #[test]
    fn neither_entry_of_an_irreducible_loop_dominates_the_other() {
        let flow = Flow::new(&[vec![1, 2], vec![2], vec![1, 3], vec![]]);
        assert!(!flow.dominates(1, 2) && !flow.dominates(2, 1) && flow.dominates(2, 3));
    }
}
