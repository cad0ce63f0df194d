//! Which lane of a warp has touched which byte, and state that differs from lane to lane.
//!
//! A warp's access leaves one record, whatever its lanes. They are told apart only where some of them
//! are ordered and others are not.

use std::array::from_fn;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::LANES;

use crate::check::shadow::GRANULE;
use crate::gpu::machine::{Lanes, members};
use crate::gpu::memory::Scattered;

pub const ALL: u32 = u32::MAX;

/// Addresses that depend on data seldom repeat. Beyond so many, each lane gets a record of its own.
const MAX_PATTERNS: usize = 1 << 12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LaneMap {
    /// The warp as one: a collective instruction, an asynchronous unit, or any access of Mosaic's.
    Warp,
    /// Each of these lanes has touched every byte.
    Each(u32),
    /// The lanes have `1 << shift` bytes each, in turn. Lane 0's are at `origin`, modulo a whole turn.
    Run {
        origin: u16,
        shift: u8,
    },
    Scattered {
        pattern: u16,
        lowest: u32,
    },
}

impl LaneMap {
    pub fn run(first: u8, bytes: u8, offset: u64) -> LaneMap {
        let turn = LANES as u64 * u64::from(bytes.next_power_of_two());
        let origin = offset.wrapping_sub(u64::from(first) * u64::from(bytes)) % turn;
        LaneMap::Run { origin: origin as u16, shift: bytes.next_power_of_two().ilog2() as u8 }
    }
}

/// The places of a scattered access, from the lowest.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Pattern {
    offsets: Lanes,
    lanes: u32,
    bytes: u32,
}

#[derive(Default)]
pub struct Patterns {
    all: Vec<Pattern>,
    numbers: FxHashMap<Pattern, u16>,
    latest: u16,
}

impl Patterns {
    /// `None` if there is no room for another.
    pub fn map(&mut self, places: &Scattered) -> Option<LaneMap> {
        let Scattered { lanes, bytes, span, .. } = *places;
        let (lowest, first) = (places.lowest.offset, lanes.trailing_zeros());
        if span == bytes {
            return Some(LaneMap::Each(lanes));
        }
        let offsets = places.offsets.map(|offset| offset - lowest);
        if members(lanes).all(|lane| offsets[lane] == (lane as u32 - first) * bytes as u32) {
            return Some(LaneMap::run(first as u8, bytes as u8, lowest.into()));
        }
        let new = Pattern { offsets, lanes, bytes: bytes as u32 };
        // The accesses to one tile mostly differ only in where they start.
        if self.all.get(usize::from(self.latest)) == Some(&new) {
            return Some(LaneMap::Scattered { pattern: self.latest, lowest });
        }
        let pattern = match self.numbers.get(&new) {
            Some(&number) => number,
            None if self.all.len() == MAX_PATTERNS => return None,
            None => {
                self.all.push(new.clone());
                *self.numbers.entry(new).or_insert(self.all.len() as u16 - 1)
            }
        };
        self.latest = pattern;
        Some(LaneMap::Scattered { pattern, lowest })
    }

    /// The lanes that have each cell of the granule at `start`, as far as the access covers it.
    pub fn lanes(&self, map: LaneMap, start: u64) -> [u32; GRANULE] {
        match map {
            LaneMap::Warp => [ALL; GRANULE],
            LaneMap::Each(lanes) => [lanes; GRANULE],
            LaneMap::Run { origin, shift } => from_fn(|cell| {
                1 << (((start + cell as u64).wrapping_sub(origin.into()) >> shift) % LANES as u64)
            }),
            LaneMap::Scattered { pattern, lowest } => {
                let Pattern { offsets, lanes, bytes } = &self.all[usize::from(pattern)];
                let mut cells = [0; GRANULE];
                for lane in members(*lanes) {
                    let from = i64::from(lowest + offsets[lane]) - start as i64;
                    let [from, to] = [from, from + i64::from(*bytes)]
                        .map(|cell| cell.clamp(0, GRANULE as i64) as usize);
                    cells[from..to].iter_mut().for_each(|cell| *cell |= 1 << lane);
                }
                cells
            }
        }
    }

    pub fn bytes(&self) -> usize {
        3 * size_of_val(&self.all[..])
    }
}

/// A value for each of some groups of lanes, which share no lane.
#[derive(Default)]
pub struct ByLanes<T>(Vec<(u32, T)>);

impl<T: Clone + Default> ByLanes<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The groups that have any of `lanes`, and which.
    #[inline]
    pub fn among(&self, lanes: u32) -> impl Iterator<Item = (u32, &T)> {
        self.0.iter().filter(move |it| it.0 & lanes != 0).map(move |it| (it.0 & lanes, &it.1))
    }

    /// The value of the group that has all of `lanes`.
    #[inline]
    pub fn of_all(&self, lanes: u32) -> Option<&T> {
        self.0.iter().find(|group| lanes & !group.0 == 0).map(|group| &group.1)
    }

    /// Makes whole groups of `lanes`, so that no other lane's value changes with theirs.
    pub fn split(&mut self, lanes: u32) -> impl Iterator<Item = &mut T> {
        let mut missing = lanes;
        for at in 0..self.0.len() {
            let own = self.0[at].0;
            missing &= !own;
            if own & lanes != 0 && own & !lanes != 0 {
                self.0[at].0 &= !lanes;
                self.0.push((own & lanes, self.0[at].1.clone()));
            }
        }
        self.0.extend((missing != 0).then(|| (missing, T::default())));
        self.0.iter_mut().filter(move |group| group.0 & lanes != 0).map(|group| &mut group.1)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map(|group| &mut group.1)
    }

    pub fn remove(&mut self, lanes: u32) {
        self.0.retain_mut(|group| {
            group.0 &= !lanes;
            group.0 != 0
        });
    }

    pub fn set(&mut self, lanes: u32, value: T) {
        self.remove(lanes);
        self.0.push((lanes, value));
    }
}
