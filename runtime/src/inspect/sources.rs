//! The lines of source around those that a kernel's instructions came from.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::Site;

/// The lines kept before and after each.
pub(super) const CONTEXT: u32 = 3;
/// A report pads the text between the two sides of a finding, up to so many lines.
const MAX_LINES: usize = 1 << 20;

/// By file and line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Sources(BTreeMap<String, BTreeMap<u32, String>>);

impl Sources {
    pub fn around<'s>(
        sites: impl Iterator<Item = &'s Site>,
        mut read: impl FnMut(&str) -> Option<String>,
    ) -> Sources {
        let (mut sources, mut files) = (Sources::default(), BTreeMap::new());
        for Site { file, line, .. } in sites.flat_map(Site::chain).filter(|site| site.is_known()) {
            let lines: &Vec<String> = files.entry(file).or_insert_with(|| {
                read(file).unwrap_or_default().lines().map(str::to_owned).collect()
            });
            for number in line.saturating_sub(CONTEXT).max(1)..=line.saturating_add(CONTEXT) {
                if let Some(text) = lines.get(number as usize - 1) {
                    let kept = sources.0.entry(file.clone()).or_default();
                    kept.entry(number).or_insert_with(|| text.clone());
                }
            }
        }
        sources
    }

    pub fn line(&self, file: &str, line: u32) -> Option<&str> {
        Some(self.0.get(file)?.get(&line)?)
    }

    /// Some lines of a file, with blank ones for those that were not kept.
    pub fn text(&self, file: &str, lines: RangeInclusive<u32>) -> String {
        let last = self.0.get(file).and_then(|it| it.keys().next_back()).map_or(0, |&it| it);
        let line = |number| self.line(file, number).unwrap_or_default().replace('\n', " ") + "\n";
        lines.take(MAX_LINES).take_while(|&number| number <= last).map(line).collect()
    }
}
