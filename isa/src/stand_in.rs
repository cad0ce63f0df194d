//! Instructions that have their documented properties, but not a chip's bits.

use std::collections::BTreeSet;

use crate::{Site, SiteId, Sites};

/// The stand-ins that a program was lowered from.
#[derive(Clone, Debug, Default)]
pub struct StandIns(BTreeSet<(SiteId, String)>);

impl StandIns {
    pub fn mark(&mut self, name: impl Into<String>, site: SiteId) {
        self.0.insert((site, name.into()));
    }

    /// Each name with its place, once for each line and in the order of the lines.
    pub fn resolve<'s>(&'s self, sites: &'s Sites) -> Vec<(&'s str, &'s Site)> {
        let mut all: Vec<_> = self.0.iter().map(|(site, name)| (&**name, &sites[*site])).collect();
        let key = |&(name, site): &(&'s str, &'s Site)| (&site.file, site.line, name);
        all.sort_by_key(key);
        all.dedup_by_key(|it| key(it));
        all
    }
}
