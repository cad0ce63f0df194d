//! The `cp.async` groups of a warp. Each lane has its own, and a wait ends only those (9.7.9.25.1).

use std::collections::VecDeque;

use super::lanes::ALL;
use crate::gpu::machine::{Lanes, members};

/// Far more than a wait leaves pending. Awaiting a later group covers those that are forgotten.
const MAX_GROUPS: usize = 1024;

/// Times are those of [`Own::Copied`](super::timelines::Own::Copied).
#[derive(Default)]
pub struct Copies {
    /// How many epochs have ended.
    closed: u32,
    /// The lanes that have committed a group and not awaited it, and its time, oldest first.
    groups: VecDeque<(u32, u32)>,
    /// By lane: the time of its latest copy, how far it has waited, and how far all lanes know that.
    latest: Lanes,
    awaited: Lanes,
    shared: Lanes,
    has_news: bool,
}

impl Copies {
    pub fn open(&self) -> u32 {
        self.closed.saturating_add(1)
    }

    pub fn issue(&mut self, lanes: u32) {
        let open = self.open();
        match lanes {
            ALL => self.latest.fill(open),
            _ => members(lanes).for_each(|lane| self.latest[lane] = open),
        }
    }

    pub fn commit(&mut self, lanes: u32) {
        if self.groups.len() == MAX_GROUPS {
            self.groups.pop_front();
        }
        self.closed = self.open();
        self.groups.push_back((lanes, self.closed));
    }

    pub fn wait(&mut self, lanes: u32, newest_pending: u32) {
        let mut left = lanes;
        while let Some(first) = members(left).next() {
            // These have committed the same groups.
            let alike = self.groups.iter().fold(left, |alike, &(lanes, _)| {
                alike & if lanes >> first & 1 == 1 { lanes } else { !lanes }
            });
            let own = self.groups.iter_mut().rev().filter(|group| group.0 & alike != 0);
            let mut time = 0;
            for group in own.skip(newest_pending as usize) {
                (time, group.0) = (time.max(group.1), group.0 & !alike);
            }
            members(alike).for_each(|lane| self.awaited[lane] = self.awaited[lane].max(time));
            self.has_news |= time != 0;
            left &= !alike;
        }
        self.groups.retain(|group| group.0 != 0);
    }

    #[inline]
    pub fn have_awaited(&self, lanes: u32, time: u32) -> bool {
        members(lanes).all(|lane| self.awaited[lane] >= time)
    }

    /// Whether some lane has waited since all last met.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    /// All lanes have met.
    pub fn share(&mut self) {
        if std::mem::take(&mut self.has_news) {
            self.shared = self.awaited;
        }
    }

    /// Gives `visit` the times up to which `lanes` have waited, each with the lanes that it holds for.
    #[inline]
    pub fn awaited(&self, lanes: u32, visit: impl FnMut(u32, u32)) {
        if self.has_news {
            self.ended(lanes, |lane| self.awaited[lane], visit);
        }
    }

    /// The same for all their copies so far, which are tied to an mbarrier.
    pub fn tie(&mut self, lanes: u32, visit: impl FnMut(u32, u32)) {
        self.closed = self.open();
        self.ended(lanes, |_| self.closed, visit);
    }

    fn ended(&self, lanes: u32, until: impl Fn(usize) -> u32, mut visit: impl FnMut(u32, u32)) {
        let known =
            |lane: usize| if lanes >> lane & 1 == 1 { until(lane) } else { self.shared[lane] };
        // A lane with nothing in flight holds the whole warp's time back no more.
        let busy = members(ALL).filter(|&lane| self.latest[lane] > known(lane));
        let whole = busy.map(known).chain(members(lanes).map(&until).max()).min().unwrap_or(0);
        visit(whole, ALL);
        members(lanes)
            .filter(|&lane| until(lane) > whole)
            .for_each(|lane| visit(until(lane), 1 << lane));
    }
}
