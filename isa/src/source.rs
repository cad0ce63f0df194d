//! Where an instruction came from in the user's program.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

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
    /// The call of the function that this place is in, unless that is the kernel itself.
    #[serde(skip)]
    pub caller: Option<Arc<Site>>,
}

/// Of a longer chain, the calls in the middle are dropped, so that no input makes it costly.
const MAX_CALLERS: usize = 64;

impl Site {
    /// A line of the kernel itself, with no column.
    pub fn new(file: impl Into<String>, line: u32) -> Site {
        Site { file: file.into(), line, column: 0, caller: None }
    }

    /// The calls that lead here, from the nearest one to the kernel's own line.
    pub fn callers(&self) -> impl Iterator<Item = &Site> {
        self.chain().skip(1)
    }

    /// This place, and then its callers.
    #[doc(hidden)]
    pub fn chain(&self) -> impl Iterator<Item = &Site> {
        std::iter::successors(Some(self), |site| site.caller.as_deref())
    }

    #[doc(hidden)]
    pub fn called_from(self, caller: &Site) -> Site {
        let caller = match caller.chain().count() {
            ..=MAX_CALLERS => Some(Arc::new(caller.clone())),
            _ => caller.caller.clone(),
        };
        Site { caller, ..self }
    }

    /// A line for each caller, with the middle of a long chain left out. `place` words one.
    #[doc(hidden)]
    pub fn describe_callers(&self, mut place: impl FnMut(&Site) -> String) -> Vec<String> {
        const KEPT_AT_EACH_END: usize = 3;
        let count = self.callers().count();
        let omitted = KEPT_AT_EACH_END..count.saturating_sub(KEPT_AT_EACH_END);
        let lines = self.callers().enumerate().filter_map(|(at, caller)| match omitted.len() {
            more @ 2.. if omitted.contains(&at) => {
                (at == omitted.start).then(|| format!("through {more} more calls"))
            }
            _ => Some(format!("called from {}", place(caller))),
        });
        lines.collect()
    }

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

/// With `{:#}`, a place in a helper also names the kernel's own line.
impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.is_known() {
            return f.write_str("an unknown line");
        }
        write!(f, "{}:{}", self.file, self.line)?;
        match self.callers().last().filter(|_| f.alternate()) {
            Some(kernel) => write!(f, " (under {kernel})"),
            None => Ok(()),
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
#[error("tilesim does not support {what}, used at {site:#}")]
pub struct Unsupported {
    /// A noun phrase, such as "the operation `math.erf`".
    pub what: String,
    /// Where the kernel uses it.
    pub site: Site,
}
