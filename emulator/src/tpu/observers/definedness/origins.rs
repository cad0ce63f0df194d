//! Where each undefined value came from.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;

use crate::tpu::memory::View;
use crate::tpu::observers::reporter::{Array, Stamp};

/// An element's state: [`DEFINED`], or the number of an [`Origin`], perhaps with [`USED`].
///
/// A tile's marks are a lane each, or none at all if every lane is defined.
pub(super) type Mark = u32;

pub(super) const DEFINED: Mark = 0;

/// Set once a value is more than a copy of unwritten memory. The larger of two marks is the worse.
pub(super) const USED: Mark = 1 << 31;

/// How an undefined value arose, the first time that it did so on these lines.
#[derive(Clone, Default)]
pub(super) struct Origin {
    pub buffer: String,
    /// Where it was left unwritten, in words, if that was before the launch.
    pub earlier: Option<Arc<str>>,
    /// The first read, and its element.
    pub read: Option<(Stamp, Vec<i64>)>,
    pub first_use: Option<Stamp>,
    /// The write under another parallel index, if the memory was not simply unwritten.
    pub writer: Option<Stamp>,
    /// The read in words, if it was out of bounds.
    pub overread: Option<String>,
}

/// Beyond so many origins, the reads out of bounds on one line share theirs.
const MAX_DISTINCT: usize = 1 << 12;

/// Their number is bounded by a kernel's buffers and lines, however long it runs.
#[derive(Default)]
pub(super) struct Origins {
    all: Vec<Origin>,
    unwritten: FxHashMap<String, Mark>,
    inherited: FxHashMap<(String, Arc<str>), Mark>,
    read: FxHashMap<(Mark, SiteId), Mark>,
    used: FxHashMap<(Mark, SiteId), Mark>,
    carried: FxHashMap<(SiteId, SiteId), Mark>,
    /// By line and element. One element may be dropped, and another from the same line used.
    overread: FxHashMap<(SiteId, Vec<i64>), Mark>,
    /// For each line that has read out of bounds, the first such read.
    pub first_overreads: BTreeMap<SiteId, Mark>,
}

fn push(all: &mut Vec<Origin>, origin: Origin) -> Mark {
    all.push(origin);
    all.len() as Mark
}

fn position(mark: Mark) -> usize {
    (mark & !USED) as usize - 1
}

impl Origins {
    pub fn unwritten(&mut self, buffer: &str) -> Mark {
        if let Some(&mark) = self.unwritten.get(buffer) {
            return mark;
        }
        let mark = push(&mut self.all, Origin { buffer: buffer.to_owned(), ..Origin::default() });
        self.unwritten.insert(buffer.to_owned(), mark);
        mark
    }

    /// For what an operand has of unwritten elements at the start.
    pub fn inherited(&mut self, buffer: &str, earlier: &Arc<str>) -> Mark {
        *self.inherited.entry((buffer.to_owned(), Arc::clone(earlier))).or_insert_with(|| {
            let (buffer, earlier) = (buffer.to_owned(), Some(Arc::clone(earlier)));
            push(&mut self.all, Origin { buffer, earlier, ..Origin::default() })
        })
    }

    pub fn after_read(&mut self, mark: Mark, now: Stamp, index: impl FnOnce() -> Vec<i64>) -> Mark {
        if mark == DEFINED || mark & USED != 0 || self.all[position(mark)].read.is_some() {
            return mark;
        }
        *self.read.entry((mark, now.site)).or_insert_with(|| {
            let origin = Origin { read: Some((now, index())), ..self.all[position(mark)].clone() };
            push(&mut self.all, origin)
        })
    }

    pub fn after_use(&mut self, mark: Mark, now: Stamp) -> Mark {
        if mark == DEFINED || mark & USED != 0 {
            return mark;
        }
        *self.used.entry((mark, now.site)).or_insert_with(|| {
            let origin = Origin { first_use: Some(now), ..self.all[position(mark)].clone() };
            push(&mut self.all, origin) | USED
        })
    }

    pub fn of(&self, mark: Mark) -> &Origin {
        &self.all[position(mark)]
    }

    /// For a read of what `writer` left under another parallel index.
    pub fn carried(&mut self, writer: Stamp, now: Stamp, array: &Array, bit: u64) -> Mark {
        *self.carried.entry((writer.site, now.site)).or_insert_with(|| {
            let (buffer, read) = (array.name.clone(), Some((now, array.index(bit))));
            push(&mut self.all, Origin { buffer, read, writer: Some(writer), ..Origin::default() })
                | USED
        })
    }

    /// For the lanes of `view` that are out of bounds. Even a copy of them is a fault.
    pub fn overread(&mut self, now: Stamp, array: &Array, view: &View) -> Mark {
        let view = view.stray_origin.as_deref().unwrap_or(view);
        let key = (now.site, view.stray_element(None).unwrap_or_default());
        let first = self.first_overreads.get(&now.site).filter(|_| self.all.len() >= MAX_DISTINCT);
        if let Some(&mark) = self.overread.get(&key).or(first) {
            return mark;
        }
        let origin = Origin {
            buffer: array.name.clone(),
            read: Some((now, key.1.clone())),
            overread: Some(view.describe_stray("a read", &array.name)),
            ..Origin::default()
        };
        let mark = push(&mut self.all, origin) | USED;
        self.overread.insert(key, mark);
        self.first_overreads.entry(now.site).or_insert(mark);
        mark
    }

    /// Records that the lanes' values have entered a computation.
    pub fn use_marks(&mut self, now: Stamp, marks: &mut [Mark]) {
        let is_unused = |mark: &Mark| (*mark as i32) > 0;
        if !marks.iter().fold(false, |any, mark| any | is_unused(mark)) {
            return;
        }
        let mut last = (DEFINED, DEFINED);
        for mark in marks.iter_mut().filter(|mark| is_unused(mark)) {
            if *mark != last.0 {
                last = (*mark, self.after_use(*mark, now));
            }
            *mark = last.1;
        }
    }
}
