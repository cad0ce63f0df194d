//! Order that passes between clusters through semaphores and flags in global memory.
//!
//! A word that is released into is a *channel*, which counts its releases. It is a timeline like
//! any other in the clock of a warp that has acquired from it, so a clock grows with the channels
//! that its cluster has heard of, and not with the grid. Each cluster remembers what it knew at its
//! latest releases. An access is over for a warp that has heard of a release that knew of it.
//!
//! Every bound here errs towards more order, which can hide a race but never invents one.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::Device;
use tilesim_isa::gpu::memory::Ordering;

use super::{ClusterId, LaunchOrder, Order, Own, Stamp, Stream, Streams, own};
use crate::clock::Clock;

pub(super) type Channel = usize;

/// Takes the releases that get no channel of their own. Every acquire hears of them.
const COMMON: Channel = 0;
const MAX_CHANNELS: usize = 2048;
const MAX_CHANNELS_PER_CLUSTER: usize = 64;
/// Of one cluster into one channel. Earlier releases merge into the oldest that is kept.
const REMEMBERED_RELEASES: usize = 16;

/// A buffer, and an offset in it.
type Word = (usize, usize);

/// The releases of one cluster into one channel, oldest first: the channel's count after each, and
/// all that the cluster had released into it by then.
#[derive(Default)]
struct Releases(VecDeque<(u32, Clock)>);

impl Releases {
    fn add(&mut self, count: u32, clock: &Clock) {
        let mut known = self.0.back().map(|latest| latest.1.clone()).unwrap_or_default();
        known.join(clock);
        self.0.push_back((count, known));
        if self.0.len() > REMEMBERED_RELEASES
            && let Some((oldest, _)) = self.0.pop_front()
        {
            self.0[0].0 = oldest;
        }
    }

    /// What is passed on by the channel's first `count` releases.
    fn within(&self, count: u32) -> Option<&Clock> {
        self.0.iter().rfind(|release| release.0 <= count).map(|release| &release.1)
    }
}

pub(super) struct Channels {
    of_word: FxHashMap<Word, Channel>,
    /// For each channel, the counts of all channels that an acquire from it hears of.
    news: Vec<Clock>,
    releases: FxHashMap<ClusterId, Vec<(Channel, Releases)>>,
    /// For each device, the counts that its warps had heard of when they exited.
    heard_by_exit: Vec<Clock>,
}

impl Channels {
    pub fn new(devices: usize) -> Channels {
        Channels {
            of_word: FxHashMap::default(),
            news: vec![Clock::default()],
            releases: FxHashMap::default(),
            heard_by_exit: vec![Clock::default(); devices],
        }
    }

    /// Whether `stamp` of `cluster` is over for one who has `heard` of so many releases of each channel.
    pub fn covers(&self, cluster: ClusterId, stamp: Stamp, heard: impl Fn(Channel) -> u32) -> bool {
        self.passed_on(cluster, heard).any(|known| stamp.is_before(known))
    }

    pub fn precedes_exit(&self, cluster: ClusterId, stamp: Stamp, device: usize) -> bool {
        self.covers(cluster, stamp, |channel| self.heard_by_exit[device].get(channel))
    }

    fn passed_on(
        &self,
        cluster: ClusterId,
        heard: impl Fn(Channel) -> u32,
    ) -> impl Iterator<Item = &Clock> {
        let own = self.releases.get(&cluster).into_iter().flatten();
        own.filter_map(move |(channel, releases)| releases.within(heard(*channel)))
    }

    fn channel_for_release(&mut self, cluster: ClusterId, word: Word) -> Channel {
        let own = self.releases.get(&cluster).map_or(&[][..], Vec::as_slice);
        let has_room = own.len() < MAX_CHANNELS_PER_CLUSTER;
        match self.of_word.get(&word) {
            Some(&channel) if has_room || own.iter().any(|used| used.0 == channel) => channel,
            None if has_room && self.news.len() < MAX_CHANNELS => {
                self.of_word.insert(word, self.news.len());
                self.news.push(Clock::default());
                self.news.len() - 1
            }
            _ => COMMON,
        }
    }

    fn release(&mut self, cluster: ClusterId, channel: Channel, clock: &Clock, streams: &Streams) {
        let news = &mut self.news[channel];
        let count = news.get(channel).saturating_add(1);
        news.raise(channel, count);
        streams.tell_heard(clock, news);
        let own = self.releases.entry(cluster).or_default();
        let at = own.iter().position(|used| used.0 == channel).unwrap_or_else(|| {
            own.push((channel, Releases::default()));
            own.len() - 1
        });
        own[at].1.add(count, clock);
    }

    fn acquire(
        &self,
        cluster: ClusterId,
        channel: Channel,
        clock: &mut Clock,
        streams: &mut Streams,
    ) {
        let news = &self.news[channel];
        if streams.heard(channel, clock) >= news.get(channel) {
            return;
        }
        for (channel, count) in news.entries() {
            Stamp { epoch: count, ..*streams.open(Stream::Channel(channel)) }.end_in(clock);
        }
        // What another warp of this cluster released may have come back by way of other clusters.
        self.passed_on(cluster, |channel| news.get(channel)).for_each(|known| clock.join(known));
    }
}

impl Streams {
    /// How many releases into `channel` a clock of this cluster has heard of.
    pub(super) fn heard(&self, channel: Channel, clock: &Clock) -> u32 {
        let stream = self.open.get(&Stream::Channel(channel));
        stream.map_or(0, |open| clock.get(open.timeline as usize))
    }

    fn tell_heard(&self, clock: &Clock, counts: &mut Clock) {
        for (stream, open) in &self.open {
            if let Stream::Channel(channel) = *stream {
                counts.raise(channel, clock.get(open.timeline as usize));
            }
        }
    }
}

/// The launch's checker, while a cluster has it.
pub(super) struct Link {
    pub cluster: ClusterId,
    pub launch: Box<LaunchOrder>,
}

/// What a cluster's current instruction has done to global memory with its ordered accesses.
#[derive(Default)]
pub(super) struct Signalling {
    read: Vec<Word>,
    /// With whether the write changed it.
    written: Vec<(Word, bool)>,
    /// Whether any warp of the cluster has executed a memory fence.
    pub has_fenced: bool,
}

impl Signalling {
    pub fn note(&mut self, buffer: usize, offset: usize, changed: Option<bool>) {
        match changed {
            Some(changed) => self.written.push(((buffer, offset), changed)),
            None => self.read.push((buffer, offset)),
        }
    }
}

impl Order {
    /// Takes the launch's checker, and leaves an empty one until [`Order::unlink`].
    pub fn link(&mut self, cluster: ClusterId, launch: &mut LaunchOrder) {
        let launch = Box::new(std::mem::replace(launch, LaunchOrder::new(Device::ALONE)));
        self.link = Some(Link { cluster, launch });
    }

    pub fn unlink(&mut self, launch: &mut LaunchOrder, has_exited: bool) {
        let Some(link) = self.link.take() else { return };
        *launch = *link.launch;
        let heard = &mut launch.channels.heard_by_exit[link.cluster.device as usize];
        for warp in self.warps.iter().filter(|_| has_exited) {
            self.streams.tell_heard(&warp.clock, heard);
        }
    }

    /// Ends an ordered load, store or atomic. `observes` is whether the warp gets to see a value.
    ///
    /// A relaxed one acquires and releases too, since it does beside a fence. But a relaxed write
    /// that changes nothing cannot be observed, and many at once with no fence before are just data.
    pub fn synchronize_clusters(&mut self, warp: u32, ordering: Ordering, observes: bool) {
        let Some(Link { cluster, launch }) = &mut self.link else { return };
        let Signalling { read, written, has_fenced } = &mut self.signalling;
        let (cluster, clock) = (*cluster, &mut self.warps[warp as usize].clock);
        if observes && !read.is_empty() {
            let channels = &launch.channels;
            let named = read.iter().filter_map(|word| channels.of_word.get(word).copied());
            for channel in named.chain([COMMON]) {
                channels.acquire(cluster, channel, clock, &mut self.streams);
            }
        }
        let is_relaxed = matches!(ordering, Ordering::Relaxed | Ordering::Acquire);
        let is_one_word = written.iter().all(|write| write.0 == written[0].0);
        written.retain(|&(_, changed)| changed || !is_relaxed);
        if !is_relaxed || is_one_word {
            written.dedup_by_key(|write| write.0);
            for &(word, _) in written.iter() {
                let channel = launch.channels.channel_for_release(cluster, word);
                launch.channels.release(cluster, channel, clock, &self.streams);
                launch.excuse_signal(cluster, own(warp, Own::Generic), word.0);
            }
        } else if *has_fenced && !written.is_empty() {
            launch.channels.release(cluster, COMMON, clock, &self.streams);
        }
        read.clear();
        written.clear();
        self.tick(warp);
    }
}
