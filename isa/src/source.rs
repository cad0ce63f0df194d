//! Where an instruction came from in the user's program.

use std::fmt;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// A place in the user's source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    /// Empty when the place is unknown.
    pub file: String,
    /// Counted from 1; 0 when the place is unknown.
    pub line: u32,
    /// Counted from 0, as Python does.
    #[serde(default)]
    pub column: u32,
}

impl Site {
    /// False for the default, which displays as "an unknown line".
    pub fn is_known(&self) -> bool {
        !self.file.is_empty()
    }

    /// `file` is a whole path, or its last components.
    #[doc(hidden)]
    pub fn is_at(&self, file: &str, line: u32) -> bool {
        self.line == line && std::path::Path::new(&self.file).ends_with(file)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_known() {
            write!(f, "{}:{}", self.file, self.line)
        } else {
            f.write_str("an unknown line")
        }
    }
}

/// An index into a program's [`Sites`]. The default is the unknown place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SiteId(u32);

impl SiteId {
    /// Every [`Sites`] starts with this place.
    pub const UNKNOWN: SiteId = SiteId(0);
}

/// The places that one program refers to.
#[derive(Clone, Debug)]
pub struct Sites(Vec<Site>);

impl Default for Sites {
    fn default() -> Self {
        Sites(vec![Site::default()])
    }
}

impl Sites {
    /// Adds a place, even if an equal one is there already.
    pub fn push(&mut self, site: Site) -> SiteId {
        self.0.push(site);
        SiteId(self.0.len() as u32 - 1)
    }

    /// In the order of their ids, so the unknown place comes first.
    pub fn iter(&self) -> impl Iterator<Item = &Site> {
        self.0.iter()
    }
}

impl Index<SiteId> for Sites {
    type Output = Site;

    fn index(&self, id: SiteId) -> &Site {
        &self.0[id.0 as usize]
    }
}

impl IndexMut<SiteId> for Sites {
    fn index_mut(&mut self, id: SiteId) -> &mut Site {
        &mut self.0[id.0 as usize]
    }
}

/// Something that may well be legal on the chip, but that tilesim cannot run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("tilesim does not support {what}, used at {site}")]
pub struct Unsupported {
    /// A noun phrase, such as "the operation `math.erf`".
    pub what: String,
    /// Where the kernel uses it.
    pub site: Site,
}
