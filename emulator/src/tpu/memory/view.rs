//! A reference: an allocation, and a map from indices to the bits that hold each element.
//!
//! Slicing never fails. A view remembers the bounds of all that it was cut from, and only an access
//! is held to them, because a kernel may name a region that it never touches.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::Fault;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::tpu) struct AllocationId(pub usize);

pub(in crate::tpu) type Index = SmallVec<[i64; 4]>;

/// Offsets and strides count bits.
#[derive(Clone, Debug, Default)]
pub(in crate::tpu) struct View {
    pub allocation: AllocationId,
    pub element_bits: u32,
    /// After a bitcast to a wider type, an element is made of pieces from neighbouring rows.
    pub pieces: Option<Pieces>,
    offset: i64,
    axes: SmallVec<[Axis; 4]>,
    /// The region out of bounds that this is a reshape or a bitcast of. No access to it is legal.
    pub stray_origin: Option<Arc<View>>,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::tpu) struct Pieces {
    pub count: u32,
    pub stride: i64,
}

#[derive(Clone, Copy, Debug)]
struct Axis {
    start: i64,
    size: i64,
    step: i64,
    /// The bounds, in the same coordinates as `start`.
    low: i64,
    high: i64,
    /// How far the array's last tile reaches beyond `high`.
    padding: i64,
    /// How far `pad_ref` has opened the view beyond `high`.
    opened: i64,
    stride: i64,
    /// After a bitcast to a narrower type, this many rows share each stored row.
    sharing: i64,
    squeezed: bool,
}

impl Axis {
    fn whole(size: i64, stride: i64) -> Axis {
        Axis {
            start: 0,
            size,
            step: 1,
            low: 0,
            high: size,
            padding: 0,
            opened: 0,
            stride,
            sharing: 1,
            squeezed: false,
        }
    }

    fn coordinate(&self, index: i64) -> i64 {
        self.start.saturating_add(index.saturating_mul(self.step))
    }

    fn holds(&self, index: i64) -> bool {
        (self.low..self.high).contains(&self.coordinate(index))
    }

    /// Where an access may end. A write beyond the last tile's padding would destroy other data.
    fn open_end(&self, writes: bool) -> i64 {
        self.high.saturating_add(if writes { self.opened.min(self.padding) } else { self.opened })
    }

    /// Makes the present region the bounds.
    fn narrow(&mut self) {
        self.low = self.low.max(self.start);
        let end = self.start.saturating_add(self.size);
        self.opened = self.opened.min(end.saturating_sub(self.high)).max(0);
        if end < self.high {
            (self.high, self.padding) = (end, 0);
        }
    }

    /// The present region in coordinates of its own.
    fn rebased(&self) -> Axis {
        let ends_array = self.sharing == 1 && self.coordinate(self.size) == self.high;
        let padding = if ends_array { self.padding } else { 0 };
        Axis { padding, ..Axis::whole(self.size / self.sharing, self.stride) }
    }

    /// Wraps for an index out of bounds, whose offset is never used.
    fn offset(&self, index: i64, element_bits: u32) -> i64 {
        let coordinate = self.coordinate(index);
        if self.sharing == 1 {
            return coordinate.wrapping_mul(self.stride);
        }
        let within = coordinate % self.sharing * i64::from(element_bits);
        (coordinate / self.sharing).wrapping_mul(self.stride).wrapping_add(within)
    }
}

impl View {
    pub fn dense(allocation: AllocationId, shape: &[u64], element_bits: u32) -> View {
        let mut stride = i64::from(element_bits);
        let mut axes = SmallVec::new();
        for &size in shape.iter().rev() {
            axes.push(Axis::whole(size as i64, stride));
            stride *= size as i64;
        }
        axes.reverse();
        View { allocation, element_bits, pieces: None, offset: 0, axes, stray_origin: None }
    }

    /// A dense array that the chip pads to whole tiles. The padding has no storage here.
    pub fn tiled(
        allocation: AllocationId,
        shape: &[u64],
        element_bits: u32,
        tile: impl Iterator<Item = u64>,
    ) -> View {
        let mut view = View::dense(allocation, shape, element_bits);
        for (axis, tile) in view.axes.iter_mut().zip(tile) {
            axis.padding = (axis.size as u64).next_multiple_of(tile) as i64 - axis.size;
        }
        view
    }

    /// The part that holds data, if the view starts in the array and ends with its last tile, or
    /// in what `pad_ref` has added.
    pub fn without_padding(&self, writes: bool) -> Option<View> {
        let is_padded = |axis: &Axis| {
            let end = axis.coordinate(axis.size);
            let is_allowed = end == axis.high + axis.padding || end <= axis.open_end(writes);
            axis.holds(0) && end > axis.high && is_allowed
        };
        self.axes.iter().any(is_padded).then(|| {
            let mut view = self.clone();
            let padded = view.axes.iter_mut().filter(|axis| is_padded(axis));
            padded.for_each(|axis| axis.size = axis.high - axis.start);
            view
        })
    }

    /// The leading elements that both have, unless their shapes are equal.
    pub fn common_part(&self, other: &View) -> Option<[View; 2]> {
        let (own, others) = (self.shape(), other.shape());
        let common = || own.iter().zip(&others).map(|(&own, &other)| (0, own.min(other), 1));
        (own != others).then(|| [self, other].map(|view| view.slice(common())))
    }

    fn visible(&mut self) -> impl Iterator<Item = &mut Axis> {
        self.axes.iter_mut().filter(|axis| !axis.squeezed)
    }

    pub fn shape(&self) -> Index {
        self.axes.iter().filter(|axis| !axis.squeezed).map(|axis| axis.size).collect()
    }

    pub fn elements(&self) -> u64 {
        self.axes.iter().fold(1, |count, axis| count.saturating_mul(axis.size.max(0) as u64))
    }

    pub fn bytes(&self) -> u64 {
        self.elements().saturating_mul(self.element_bits.into()).div_ceil(8)
    }

    /// Takes a start, a size and a step for each dimension. Only the last slice may have steps.
    pub fn slice(&self, ranges: impl IntoIterator<Item = (i64, i64, i64)>) -> View {
        let mut view = self.clone();
        for (axis, (start, size, step)) in view.visible().zip(ranges) {
            axis.narrow();
            (axis.start, axis.size, axis.step) = (axis.start.saturating_add(start), size, step);
        }
        view
    }

    /// `pad_ref`. Padding that follows a region out of bounds stays out of bounds.
    pub fn pad(&self, shape: &[u64]) -> View {
        let mut view = self.clone();
        for (axis, &size) in view.visible().zip(shape) {
            axis.narrow();
            if axis.coordinate(axis.size) <= axis.open_end(false) {
                axis.opened = axis.coordinate(size as i64).saturating_sub(axis.high).max(0);
            }
            axis.size = size as i64;
        }
        view
    }

    /// Whether it leaves its bounds, but only for what `pad_ref` has added.
    pub fn reaches_padding(&self, writes: bool) -> bool {
        let last = |axis: &Axis| axis.coordinate(axis.size.saturating_sub(1));
        let fits = |it: &Axis| it.size > 0 && it.low <= it.start && last(it) < it.open_end(writes);
        self.axes.iter().any(|axis| axis.opened > 0 && last(axis) >= axis.high)
            && self.axes.iter().all(fits)
    }

    pub fn squeeze(&self, dropped: &[bool]) -> View {
        let mut view = self.clone();
        view.visible().zip(dropped).for_each(|(axis, &dropped)| axis.squeezed = dropped);
        view
    }

    /// How many rows share a stored row, which is 1 unless a bitcast narrowed the view.
    fn sharing(&self) -> i64 {
        self.axes.iter().map(|axis| axis.sharing).product()
    }

    /// The same bits in coordinates of their own, with any narrowing undone.
    ///
    /// The view must be within its bounds.
    fn rebased(&self) -> Result<View, Fault> {
        if self.axes.iter().any(|a| a.start % a.sharing != 0 || a.size % a.sharing != 0) {
            return Err(Fault::unsupported("a reshape or bitcast of a part of a packed row"));
        }
        let start: i64 = self.axes.iter().map(|a| a.start / a.sharing * a.stride).sum();
        let kept = self.axes.iter().filter(|axis| !axis.squeezed);
        let axes = kept.map(Axis::rebased).collect();
        let element_bits = self.element_bits * self.sharing() as u32;
        Ok(View {
            offset: self.offset + start,
            axes,
            element_bits,
            stray_origin: self.stray_origin.clone(),
            ..*self
        })
    }

    /// `change` is a reshape or a bitcast, which needs a view within its bounds.
    pub fn reinterpreted(
        &self,
        change: impl FnOnce(&View) -> Result<View, Fault>,
    ) -> Result<View, Fault> {
        if self.stray_element(None).is_none() {
            return change(self);
        } else if self.reaches_padding(false) {
            return Err(Fault::unsupported("a reshape or bitcast of what `pad_ref` has padded"));
        }
        let shape: Vec<u64> = self.shape().iter().map(|&size| size.max(0) as u64).collect();
        if self.elements() >> 48 != 0 {
            return Err(Fault::unsupported("a reshape or bitcast of over 2^48 elements"));
        }
        let mut stand_in = View::dense(self.allocation, &shape, self.element_bits);
        stand_in.stray_origin = self.stray_origin.clone().or_else(|| Some(self.clone().into()));
        change(&stand_in)
    }

    pub fn reshape(&self, shape: &[u64]) -> Result<View, Fault> {
        let mut view = self.rebased()?;
        if let sharing @ 2.. = self.sharing() as u64 {
            return match *shape {
                [ref outer @ .., rows, columns]
                    if rows % sharing == 0 && columns == view.columns() as u64 =>
                {
                    let stored = view.reshape(&[outer, &[rows / sharing, columns]].concat())?;
                    stored.bitcast(self.element_bits)
                }
                _ => Err(Fault::unsupported("a reshape that divides a packed row")),
            };
        }
        let before = std::mem::take(&mut view.axes);
        let mut old = before.iter().rev().filter(|axis| axis.size != 1);
        let irregular = || Fault::unsupported("a reshape that merges dimensions across a gap");
        // `left` elements at intervals of `stride` have yet to be given to a new dimension.
        let (mut left, mut stride) = (1, 0);
        for size in shape.iter().rev().map(|&size| size as i64) {
            while size == 0 || left % size != 0 {
                let outer = old.next().ok_or_else(irregular)?;
                if left == 1 {
                    stride = outer.stride;
                } else if outer.stride != left * stride {
                    return Err(irregular());
                }
                left *= outer.size;
            }
            view.axes.push(Axis::whole(size, stride));
            (left, stride) = (left / size, stride * size);
        }
        // The last dimensions keep their tiles if they keep their sizes.
        let pairs = view.axes.iter_mut().zip(before.iter().rev());
        for (new, old) in pairs.take_while(|(new, old)| new.size == old.size) {
            new.padding = old.padding;
        }
        view.axes.reverse();
        Ok(view)
    }

    /// A TPU packs narrow types along the second-to-last dimension, the first row lowest.
    pub fn bitcast(&self, bits: u32) -> Result<View, Fault> {
        let mut view = self.rebased()?;
        let ([.., rows, _], None) = (&mut view.axes[..], self.pieces) else {
            return Err(Fault::unsupported("a bitcast of a one-dimensional or widened reference"));
        };
        if bits > view.element_bits {
            let count = bits / view.element_bits;
            view.pieces = Some(Pieces { count, stride: rows.stride });
            *rows = Axis::whole(rows.size / i64::from(count), rows.stride * i64::from(count));
        } else {
            let sharing = i64::from(view.element_bits / bits);
            *rows = Axis { sharing, ..Axis::whole(rows.size * sharing, rows.stride) };
        }
        view.element_bits = bits;
        Ok(view)
    }

    /// The coordinates of an element that is out of bounds, among those that `mask` enables.
    pub fn stray_element(&self, mask: Option<&[u32]>) -> Option<Vec<i64>> {
        let fits = |axis: &Axis| axis.size > 0 && axis.holds(0) && axis.holds(axis.size - 1);
        if self.axes.iter().all(fits) || self.axes.iter().any(|axis| axis.size == 0) {
            return None;
        }
        let Some(mask) = mask else {
            let first_stray = |axis: &Axis| match axis.holds(0) && axis.size > 0 && !fits(axis) {
                true => axis.coordinate((axis.high - axis.start - 1) / axis.step + 1),
                false => axis.start,
            };
            return Some(self.axes.iter().map(first_stray).collect());
        };
        (0..mask.len()).filter(|&lane| mask[lane] != 0).find_map(|lane| {
            let mut rest = lane as i64;
            let mut index = Index::from_elem(0, self.axes.len());
            for (index, axis) in index.iter_mut().zip(&self.axes).rev() {
                (*index, rest) = (rest % axis.size, rest / axis.size);
            }
            let pairs = || self.axes.iter().zip(&index);
            let strays = pairs().any(|(axis, &index)| !axis.holds(index));
            strays.then(|| pairs().map(|(axis, &index)| axis.coordinate(index)).collect())
        })
    }

    /// The part that is within the bounds, and for each lane of the whole whether it is in that part.
    pub fn clipped(&self) -> (View, Vec<bool>) {
        let (mut part, mut lanes) = (self.clone(), vec![true]);
        for axis in &mut part.axes {
            let held: Vec<bool> = (0..axis.size).map(|index| axis.holds(index)).collect();
            lanes =
                lanes.iter().flat_map(|&outer| held.iter().map(move |&it| it && outer)).collect();
            axis.start = axis.coordinate(held.iter().take_while(|&&it| !it).count() as i64);
            axis.size = held.iter().filter(|&&it| it).count() as i64;
        }
        (part, lanes)
    }

    /// A mask of the lanes that are within the bounds, and that `mask` enables.
    pub fn lanes_inside(&self, mask: Option<&[u32]>) -> Vec<u32> {
        let enabled = |lane| mask.map_or(!0, |mask: &[u32]| mask[lane]);
        let inside = self.clipped().1.into_iter().enumerate();
        inside.map(|(lane, is_inside)| if is_inside { enabled(lane) } else { 0 }).collect()
    }

    /// Whether no element is within the bounds. It errs towards false for a negative size or a step.
    pub fn is_wholly_outside(&self) -> bool {
        let is_outside = |it: &Axis| it.start.max(it.low) >= it.coordinate(it.size).min(it.high);
        self.axes.iter().any(|axis| axis.size > 0 && axis.step == 1 && is_outside(axis))
    }

    /// The region as Python would write it, such as `[2, 0:8]`.
    pub fn region(&self) -> String {
        let axis = |axis: &Axis| match (axis.size, axis.step) {
            (1, _) => axis.start.to_string(),
            (size, 1) => format!("{}:{}", axis.start, axis.coordinate(size)),
            (size, step) => format!("{}:{}:{step}", axis.start, axis.coordinate(size)),
        };
        bracketed(self.axes.iter().map(axis))
    }

    /// `what` is what was done with the view, and `name` its allocation's.
    pub fn describe_stray(&self, what: &str, name: &str) -> String {
        format!("{what} of `{name}{}`, outside the bounds {}", self.region(), self.bounds())
    }

    pub fn bounds(&self) -> String {
        bracketed(self.axes.iter().map(|axis| format!("{}:{}", axis.low, axis.high)))
    }

    pub fn columns(&self) -> usize {
        self.axes.last().map_or(1, |axis| axis.size as usize)
    }

    pub fn column_stride(&self) -> i64 {
        self.axes.last().map_or(0, |axis| axis.stride.wrapping_mul(axis.step))
    }

    /// Whether each row is a run of whole bytes, which [`View::row_bytes`] can give.
    pub fn has_plain_rows(&self) -> bool {
        let adjacent = self.columns() == 1 || self.column_stride() == i64::from(self.element_bits);
        // A narrowed element of whole bytes still starts on a byte.
        adjacent && self.pieces.is_none() && self.element_bits >= 8
    }

    /// The view's bits, if its elements follow each other without a gap. It must be within bounds.
    pub fn dense_bits(&self) -> Option<Range<u64>> {
        let (mut start, mut length) = (self.offset, i64::from(self.element_bits));
        for axis in self.axes.iter().rev() {
            if axis.sharing != 1 || (axis.size != 1 && (axis.step, axis.stride) != (1, length)) {
                return None;
            }
            start = start.wrapping_add(axis.start.wrapping_mul(axis.stride));
            length = length.wrapping_mul(axis.size);
        }
        self.pieces.is_none().then_some(start as u64..start.wrapping_add(length) as u64)
    }

    pub fn row_bytes(&self) -> impl Iterator<Item = Range<usize>> {
        let length = self.columns() * self.element_bits as usize / 8;
        self.rows().map(move |bit| bit as usize / 8..bit as usize / 8 + length)
    }

    /// Where each row starts, in row-major order.
    pub fn rows(&self) -> impl Iterator<Item = i64> {
        let (outer, last) = self.axes.split_at(self.axes.len().saturating_sub(1));
        let bits = self.element_bits;
        let base = last.iter().fold(self.offset, |sum, a| sum.wrapping_add(a.offset(0, bits)));
        let mut index = Index::from_elem(0, outer.len());
        let mut ended = self.elements() == 0;
        std::iter::from_fn(move || {
            if ended {
                return None;
            }
            let (mut start, mut carry) = (base, true);
            for (index, axis) in index.iter_mut().zip(outer).rev() {
                start = start.wrapping_add(axis.offset(*index, bits));
                *index += i64::from(carry);
                carry = *index == axis.size;
                *index = if carry { 0 } else { *index };
            }
            ended = carry;
            Some(start)
        })
    }
}

fn bracketed(items: impl Iterator<Item = String>) -> String {
    let items: Vec<_> = items.collect();
    if items.is_empty() { String::new() } else { format!("[{}]", items.join(", ")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(shape: &[u64]) -> View {
        View::dense(AllocationId::default(), shape, 8)
    }

    #[test]
    fn a_reshape_may_split_across_a_gap_but_not_merge() {
        let left_half = bytes(&[4, 4]).slice([(0, 4, 1), (1, 2, 1)]);
        let split = left_half.reshape(&[2, 1, 2, 2]).unwrap();
        assert_eq!(split.row_bytes().collect::<Vec<_>>(), [1..3, 5..7, 9..11, 13..15]);
        assert!(left_half.reshape(&[2, 4]).is_err());
    }

    #[test]
    fn a_slice_is_held_to_the_bounds_of_all_that_it_was_cut_from() {
        let overhang = bytes(&[8]).slice([(6, 4, 1)]);
        assert_eq!(overhang.slice([(0, 2, 1)]).stray_element(None), None);
        assert_eq!(overhang.slice([(1, 2, 2)]).stray_element(None), Some(vec![9]));
        assert_eq!(overhang.slice([(-1, 1, 1)]).stray_element(None), Some(vec![5]));
    }

    #[test]
    fn a_mask_excuses_only_the_lanes_that_it_disables() {
        let overhang = bytes(&[2, 2]).slice([(1, 2, 1), (0, 2, 1)]);
        assert_eq!(overhang.stray_element(Some(&[!0, !0, 0, 0])), None);
        assert_eq!(overhang.stray_element(Some(&[0, 0, 0, !0])), Some(vec![2, 1]));
    }
}
