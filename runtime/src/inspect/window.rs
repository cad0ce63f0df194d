//! The part of a timeline that a page shows. Its size does not depend on the run's length.

use std::collections::{BTreeMap, BTreeSet};

use tilesim_emulator::probe::{Event, EventId, Fill, History, Timeline, Track};

use crate::{Finding, Party};

const EVENTS_BEFORE: usize = 400;
const EVENTS_AFTER: usize = 100;
const FILLS_PER_BUFFER: usize = 24;
const MAX_BUFFERS: usize = 32;

pub(super) struct Window<'h> {
    pub events: BTreeMap<EventId, &'h Event>,
    /// The events of a finding's two sides, where they have any.
    pub sides: [Option<EventId>; 2],
    /// By owner and buffer.
    pub fills: BTreeMap<(String, &'h str), Vec<&'h Fill>>,
}

impl<'h> Window<'h> {
    /// Around a finding, or else from the start.
    pub fn new(history: &'h History, finding: Option<&Finding>) -> Window<'h> {
        let timeline = &history.timeline;
        let moment = finding.map_or(timeline.dropped, |finding| history.moment_of(finding));
        let parties = [finding.map(|it| &it.at), finding.and_then(|it| it.other.as_ref())];
        let at = parties[0].and_then(|party| latest(timeline, party, moment));
        let other = parties[1].and_then(|party| latest(timeline, party, moment));

        let tracks = parties.iter().flatten().filter_map(|party| Track::of(&party.actor));
        let mut blocks: BTreeSet<_> = tracks.map(|track| track.block).collect();
        if blocks.is_empty() {
            blocks.extend(timeline.events().next().map(|first| first.1.track.block));
        }
        let near = timeline.events().filter(|(_, event)| blocks.contains(&event.track.block));
        let moment = at.map_or(moment, |at| at + 1);
        let before = near.clone().rev().filter(|event| event.0 < moment).take(EVENTS_BEFORE);
        let mut events: BTreeMap<_, _> = before.collect();
        let room = EVENTS_BEFORE + EVENTS_AFTER - events.len();
        events.extend(near.filter(|event| event.0 >= moment).take(room));
        let causes = events.values().flat_map(|event| &event.causes).copied();
        let wanted: Vec<_> = causes.take(EVENTS_BEFORE).chain(other).collect();
        events.extend(wanted.into_iter().filter_map(|id| Some((id, timeline.get(id)?))));

        let near = timeline.fills().filter(|fill| blocks.contains(&fill.track.block));
        let before = near.clone().rev().filter(|fill| fill.event < moment);
        let mut fills = BTreeMap::<_, Vec<_>>::new();
        for fill in before.chain(near.filter(|fill| fill.event >= moment)) {
            let key = (fill.track.owner(), &*fill.buffer);
            if fills.len() < MAX_BUFFERS || fills.contains_key(&key) {
                let kept = fills.entry(key).or_default();
                kept.extend((kept.len() < FILLS_PER_BUFFER).then_some(fill));
            }
        }
        fills.values_mut().for_each(|fills| fills.sort_by_key(|fill| fill.event));
        Window { events, sides: [at, other], fills }
    }
}

/// The party's last event on its line, before `moment`.
fn latest(timeline: &Timeline, party: &Party, moment: EventId) -> Option<EventId> {
    let track = Track::of(&party.actor)?;
    let is_its = |event: &Event| {
        Track { device: track.device, ..event.track } == track
            && (event.track.device.is_none() || event.track.device == track.device)
            && timeline.sites[event.site].is_at(&party.site.file, party.site.line)
    };
    let mut own = timeline.events().rev().filter(|&(id, event)| id < moment && is_its(event));
    // A line may also signal or wait, but a finding is mostly about the data that it moves.
    let last = own.next()?;
    let nearby = std::iter::once(last).chain(own.take(3));
    Some(nearby.into_iter().find(|(_, event)| event.kind.moves_data()).unwrap_or(last).0)
}
