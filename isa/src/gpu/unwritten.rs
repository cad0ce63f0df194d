//! The bytes of a global buffer that have no value yet.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Site;
use crate::number::runs_of;

/// Memory that was allocated without values, as a launch finds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unwritten {
    pub allocated_at: Site,
    /// Of these, one counts only while the fill is intact in all of them that share its line. So a
    /// write that the host has not announced causes no false alarm.
    #[serde(skip)]
    pub bytes: ByteSet,
    /// If there are any, they make up `bytes`, which is then exact, and each has its own origin.
    #[serde(skip)]
    pub stretches: Vec<Stretch>,
}

/// Bytes that were found unwritten just before a launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub bytes: Range<usize>,
    /// The predicate of a sentence about one of its elements: "was allocated at …".
    pub origin: Arc<str>,
}

impl Stretch {
    /// The one of `all`, which are in order, that has this byte.
    pub fn at(all: &[Stretch], byte: usize) -> Option<&Stretch> {
        all.get(all.partition_point(|it| it.bytes.end <= byte)).filter(|it| it.bytes.start <= byte)
    }
}

impl Unwritten {
    /// `None` if there are no `stretches`, which are in order.
    pub fn of(stretches: &[Stretch]) -> Option<Unwritten> {
        let mut bytes = ByteSet::of(stretches.first()?.bytes.start..stretches.last()?.bytes.end);
        stretches.windows(2).for_each(|pair| bytes.remove(pair[0].bytes.end..pair[1].bytes.start));
        Some(Unwritten { allocated_at: Site::default(), bytes, stretches: stretches.to_vec() })
    }

    /// What new memory is filled with: a NaN in every float of 16 bits or more, and no common integer.
    pub const FILL: [u8; 2] = 0x7ffdu16.to_le_bytes();
}

const LINES_PER_LEAF: usize = 16;
const LEAF_BYTES: usize = LINES_PER_LEAF * ByteSet::LINE_BYTES;
const FANOUT: usize = 32;

/// A set of offsets, which only shrinks. It is a tree whose copies share their nodes, so a copy is
/// free, and memory is spent only where members and others lie side by side.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ByteSet {
    root: Node,
    /// How many offsets the root stands for.
    span: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Node {
    /// The only node without a member.
    #[default]
    Empty,
    Full,
    Leaf(Arc<[u128; LINES_PER_LEAF]>),
    Branch(Arc<[Node; FANOUT]>),
}

impl ByteSet {
    /// A line is a word with a bit for each of so many bytes. It starts at a multiple of this.
    pub const LINE_BYTES: usize = 128;

    pub fn of(bytes: Range<usize>) -> ByteSet {
        let mut span = LEAF_BYTES;
        while span < bytes.end {
            span *= FANOUT;
        }
        let mut set = ByteSet { root: Node::Full, span };
        set.remove(0..bytes.start);
        set.remove(bytes.end..span);
        set
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(self.root, Node::Empty)
    }

    pub fn count(&self) -> usize {
        self.root.count(self.span)
    }

    pub fn first(&self) -> Option<usize> {
        self.root.first(self.span)
    }

    /// Visits its members in order. Two ranges may touch.
    pub fn for_each_range(&self, mut visit: impl FnMut(Range<usize>)) {
        self.root.for_each_range(0, self.span, &mut visit);
    }

    #[inline]
    pub fn line(&self, start: usize) -> u128 {
        let (mut node, mut span) = (&self.root, self.span);
        if start >= span {
            return 0;
        }
        loop {
            match node {
                Node::Empty => return 0,
                Node::Full => return u128::MAX,
                Node::Leaf(lines) => return lines[start / Self::LINE_BYTES % LINES_PER_LEAF],
                Node::Branch(children) => {
                    span /= FANOUT;
                    node = &children[(start >> span.trailing_zeros()) % FANOUT];
                }
            }
        }
    }

    /// The bits of some bytes of a line.
    #[inline]
    pub fn mask(bytes: &Range<usize>) -> u128 {
        u128::MAX.checked_shr((Self::LINE_BYTES - bytes.len()) as u32).unwrap_or(0) << bytes.start
    }

    #[inline]
    pub fn remove_from_line(&mut self, start: usize, bits: u128) {
        if self.line(start) & bits != 0 {
            self.root.remove(self.span, start..start + Self::LINE_BYTES, bits);
        }
    }

    pub fn remove(&mut self, bytes: Range<usize>) {
        let bytes = bytes.start..bytes.end.min(self.span);
        if !bytes.is_empty() {
            self.root.remove(self.span, bytes, u128::MAX);
        }
    }

    /// Both must be copies of one set. The cost follows what has been removed from them since.
    pub fn intersect(&mut self, other: &ByteSet) {
        self.root.intersect(&other.root);
    }

    /// A bit for each of the first `size` bytes, lowest first.
    pub fn to_bitmap(&self, size: usize) -> Vec<u8> {
        let lines = (0..size).step_by(Self::LINE_BYTES).map(|start| self.line(start));
        lines.flat_map(u128::to_le_bytes).take(size.div_ceil(8)).collect()
    }

    pub fn from_bitmap(bitmap: &[u8], size: usize) -> ByteSet {
        let mut set = ByteSet::of(0..size);
        for start in (0..size).step_by(Self::LINE_BYTES) {
            let line = std::array::from_fn(|at| *bitmap.get(start / 8 + at).unwrap_or(&0));
            set.remove_from_line(start, !u128::from_le_bytes(line));
        }
        set
    }
}

impl Node {
    fn count(&self, span: usize) -> usize {
        match self {
            Node::Empty => 0,
            Node::Full => span,
            Node::Leaf(lines) => lines.iter().map(|line| line.count_ones() as usize).sum(),
            Node::Branch(children) => children.iter().map(|it| it.count(span / FANOUT)).sum(),
        }
    }

    fn first(&self, span: usize) -> Option<usize> {
        match self {
            Node::Empty => None,
            Node::Full => Some(0),
            Node::Leaf(lines) => {
                let at = lines.iter().position(|&line| line != 0)?;
                Some(at * ByteSet::LINE_BYTES + lines[at].trailing_zeros() as usize)
            }
            Node::Branch(children) => {
                let (part, mut children) = (span / FANOUT, children.iter().enumerate());
                children.find_map(|(at, child)| Some(at * part + child.first(part)?))
            }
        }
    }

    fn for_each_range(&self, start: usize, span: usize, visit: &mut impl FnMut(Range<usize>)) {
        match self {
            Node::Empty => {}
            Node::Full => visit(start..start + span),
            Node::Leaf(lines) => {
                for (start, line) in (start..).step_by(ByteSet::LINE_BYTES).zip(**lines) {
                    runs_of(line).for_each(|run| visit(start + run.start..start + run.end));
                }
            }
            Node::Branch(children) => {
                for (start, child) in (start..).step_by(span / FANOUT).zip(&**children) {
                    child.for_each_range(start, span / FANOUT, visit);
                }
            }
        }
    }

    /// Removes those of `bytes` that have a bit in `bits`, which stands for every line.
    fn remove(&mut self, span: usize, bytes: Range<usize>, bits: u128) {
        match self {
            _ if bytes.len() == span && bits == u128::MAX => *self = Node::Empty,
            Node::Empty => {}
            Node::Full => {
                *self = match span {
                    LEAF_BYTES => Node::Leaf([u128::MAX; LINES_PER_LEAF].into()),
                    _ => Node::Branch([const { Node::Full }; FANOUT].into()),
                };
                self.remove(span, bytes, bits);
            }
            Node::Leaf(lines) => {
                let lines = Arc::make_mut(lines);
                for (at, part) in parts(bytes, ByteSet::LINE_BYTES) {
                    lines[at] &= !(ByteSet::mask(&part) & bits);
                }
            }
            Node::Branch(children) => {
                let children = Arc::make_mut(children);
                for (at, part) in parts(bytes, span / FANOUT) {
                    children[at].remove(span / FANOUT, part, bits);
                }
            }
        }
        self.prune();
    }

    fn intersect(&mut self, other: &Node) {
        match (&mut *self, other) {
            (Node::Full, _) | (_, Node::Empty) => *self = other.clone(),
            (Node::Leaf(own), Node::Leaf(other)) if !Arc::ptr_eq(own, other) => {
                Arc::make_mut(own).iter_mut().zip(&**other).for_each(|(own, other)| *own &= other);
            }
            (Node::Branch(own), Node::Branch(other)) if !Arc::ptr_eq(own, other) => {
                let pairs = Arc::make_mut(own).iter_mut().zip(&**other);
                pairs.for_each(|(own, other)| own.intersect(other));
            }
            _ => return,
        }
        self.prune();
    }

    /// It looks from the end, which is mostly written last.
    fn prune(&mut self) {
        let is_empty = match self {
            Node::Leaf(lines) => lines.iter().rev().all(|&line| line == 0),
            Node::Branch(children) => children.iter().rev().all(|it| matches!(it, Node::Empty)),
            _ => false,
        };
        if is_empty {
            *self = Node::Empty;
        }
    }
}

/// The number of each part that has some of `bytes`, and their place in it. `size` is a power of two.
#[inline]
fn parts(bytes: Range<usize>, size: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let shift = size.trailing_zeros();
    (bytes.start >> shift..(bytes.end + size - 1) >> shift).map(move |at| {
        let start = at << shift;
        (at, bytes.start.saturating_sub(start)..(bytes.end - start).min(size))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_agrees_with_a_flag_for_each_byte() {
        let mut state = 1usize;
        let mut draw = |limit: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % limit
        };
        for size in [1, 130, LEAF_BYTES, 5000, 70_001] {
            let (mut set, mut flags) = (ByteSet::of(0..size), vec![true; size]);
            for _ in 0..60 {
                let (before, mut other) = (set.clone(), set.clone());
                let count = before.count();
                let (start, scale) = (draw(size), draw(13));
                let bytes = start..(start + draw(1 << scale)).min(size);
                set.remove(bytes.clone());
                flags[bytes].fill(false);
                let byte = draw(size);
                other.remove_from_line(byte - byte % 128, 1 << (byte % 128));
                flags[byte] = false;
                set.intersect(&other);

                assert_eq!(before.count(), count);
                assert_eq!(set.count(), flags.iter().filter(|&&it| it).count());
                assert_eq!(set.first(), flags.iter().position(|&it| it));
                let mut visited = vec![false; size];
                set.for_each_range(|range| visited[range].fill(true));
                assert_eq!(visited, flags);
                let bitmap = set.to_bitmap(size);
                assert!((0..size).all(|at| (bitmap[at / 8] >> (at % 8) & 1 != 0) == flags[at]));
                assert_eq!(ByteSet::from_bitmap(&bitmap, size).to_bitmap(size), bitmap);
            }
            (0..size).for_each(|at| set.remove(at..at + 1));
            assert!(set.is_empty());
        }
    }

    #[test]
    fn a_huge_set_costs_only_what_is_removed() {
        let mut set = ByteSet::of(3..1 << 40);
        set.remove(10..(1 << 40) - 1);
        assert_eq!((set.count(), set.first(), set.line(0)), (8, Some(3), 0x3f8));
    }
}
