//! From `.loc` lines back to the user's source.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tilesim_isa::{Site, SiteId, Sites};

use crate::Error;
use crate::ptx::{Module, Position};

pub(super) struct Locations<'p> {
    module_file: String,
    files: &'p BTreeMap<u32, String>,
    pub sites: Sites,
    ids: FxHashMap<Site, SiteId>,
    /// The user's line that each place last stood for.
    meanings: FxHashMap<[u32; 3], SiteId>,
}

/// Whether a file belongs to Triton's or CUDA's own library, which NVRTC names without a folder.
fn is_library(path: &str) -> bool {
    const FOLDERS: [&str; 5] = [
        "/triton/language/",
        "/triton/experimental/",
        "/include/cuda",
        "/include/cccl/",
        "/include/crt/",
    ];
    let name = path.rsplit('/').next().unwrap_or_default();
    let is_header = [".h", ".hpp"].iter().any(|ending| name.ends_with(ending));
    let is_toolkits =
        path.contains("/include/") && ["/cuda", "/nvidia/"].iter().any(|it| path.contains(it));
    FOLDERS.iter().any(|folder| path.contains(folder))
        || (is_header && (is_toolkits || name.starts_with("__nv") || name.starts_with("sm_")))
}

impl<'p> Locations<'p> {
    pub fn new(module: &'p Module, module_file: String) -> Self {
        let (sites, ids, meanings) = Default::default();
        Locations { module_file, files: &module.files, sites, ids, meanings }
    }

    pub fn id(&mut self, site: Site) -> SiteId {
        *self.ids.entry(site).or_insert_with_key(|site| self.sites.push(site.clone()))
    }

    pub fn has_source(&self) -> bool {
        !self.meanings.is_empty()
    }

    pub fn in_module(&self, at: Position) -> Site {
        Site { file: self.module_file.clone(), line: at.line as u32, column: 0 }
    }

    /// What a library does counts as the line that it was inlined at. `None` if that is unknown.
    pub fn follow(&mut self, own: [u32; 3], inlined_at: Option<[u32; 3]>) -> Option<SiteId> {
        let outer = || inlined_at.and_then(|outer| self.meanings.get(&outer).copied());
        let id = match self.user_site(own) {
            Some(site) => self.id(site),
            None => outer().or_else(|| self.user_site(inlined_at?).map(|site| self.id(site)))?,
        };
        self.meanings.insert(own, id);
        Some(id)
    }

    fn user_site(&self, [file, line, _]: [u32; 3]) -> Option<Site> {
        let file = self.files.get(&file).filter(|file| line != 0 && !is_library(file))?;
        // Compilers disagree on where columns start, so a report marks the whole line.
        Some(Site { file: file.clone(), line, column: 0 })
    }

    pub fn malformed(&self, Position { line, column }: Position, cause: String) -> Error {
        Error::Ptx { file: self.module_file.clone(), line, column, cause }
    }
}
