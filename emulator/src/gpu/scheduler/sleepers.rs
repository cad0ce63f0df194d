//! The clusters that spin on words of global memory, and need not run until one of those changes.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::gpu::memory::{Global, Overlay};

/// A buffer, and some bytes of it.
pub type Word = (usize, Range<usize>);

/// A write disturbs only those who watch its page, so a signal costs the same however many sleep.
pub struct Sleepers {
    /// By place.
    sleepers: Vec<Sleeper>,
    /// By buffer and page, the places that the next write disturbs. Some may have woken since.
    watchers: FxHashMap<(usize, usize), Vec<usize>>,
    /// The places that have been disturbed since this was last emptied.
    pub disturbed: Vec<usize>,
}

#[derive(Default)]
struct Sleeper {
    words: Vec<Word>,
    /// What they held when it fell asleep.
    values: Vec<u8>,
    /// Whether nothing has been written near them since they were last compared.
    is_watching: bool,
}

fn values<'a>(words: &'a [Word], global: &'a Global) -> impl Iterator<Item = &'a u8> {
    words.iter().flat_map(|(buffer, bytes)| &global.bytes(*buffer)[bytes.clone()])
}

impl Sleepers {
    pub fn new(places: usize) -> Sleepers {
        let sleepers = (0..places).map(|_| Sleeper::default()).collect();
        Sleepers { sleepers, watchers: FxHashMap::default(), disturbed: Vec::new() }
    }

    pub fn add_place(&mut self) {
        self.sleepers.push(Sleeper::default());
    }

    pub fn fall_asleep(&mut self, place: usize, words: Vec<Word>, global: &Global) {
        let values = values(&words, global).copied().collect();
        self.sleepers[place] = Sleeper { words, values, is_watching: false };
        self.is_unchanged(place, global);
    }

    /// Whether the words that a place fell asleep on hold what they did.
    #[inline]
    pub fn is_unchanged(&mut self, place: usize, global: &Global) -> bool {
        let sleeper = &mut self.sleepers[place];
        if !sleeper.is_watching && values(&sleeper.words, global).eq(&sleeper.values) {
            sleeper.is_watching = true;
            for (buffer, bytes) in &sleeper.words {
                for page in Overlay::pages_of(bytes) {
                    self.watchers.entry((*buffer, page)).or_default().push(place);
                }
            }
        }
        sleeper.is_watching
    }

    pub fn disturb(&mut self, writes: &Overlay) {
        for place in writes.pages().filter_map(|page| self.watchers.remove(&page)).flatten() {
            self.sleepers[place].is_watching = false;
            self.disturbed.push(place);
        }
    }

    /// For a round in which all run, and so fall asleep anew.
    pub fn wake_all(&mut self) {
        self.watchers.clear();
    }
}
