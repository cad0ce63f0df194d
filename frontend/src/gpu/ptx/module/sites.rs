//! From `.loc` lines back to the user's source, and to the calls that lead there.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tilesim_isa::{Site, SiteId, Sites};

use super::libraries::is_library;
use crate::Error;
use crate::ptx::{Location, Module, Position};

pub(super) struct Locations<'p> {
    module_file: String,
    /// Those that are no library's.
    files: BTreeMap<u32, &'p str>,
    /// By the name without its folders, unless two have the same.
    files_by_name: FxHashMap<&'p str, Option<u32>>,
    pub sites: Sites,
    /// By file, line and caller. The module itself is no numbered file.
    ids: FxHashMap<(Option<u32>, u32, Option<SiteId>), SiteId>,
    /// The user's line that each place of the current function last stood for.
    meanings: FxHashMap<[u32; 3], Option<SiteId>>,
    /// The call of the current function.
    call: Option<SiteId>,
    has_source: bool,
}

impl<'p> Locations<'p> {
    pub fn new(module: &'p Module, module_file: String) -> Self {
        let (mut files, mut files_by_name) = (BTreeMap::new(), FxHashMap::default());
        for (&number, path) in &module.files {
            let name = path.rsplit('/').next().unwrap_or_default();
            files_by_name.entry(name).and_modify(|it| *it = None).or_insert(Some(number));
            if !is_library(path) {
                files.insert(number, &**path);
            }
        }
        let (sites, ids, meanings, call, has_source) = Default::default();
        Locations { module_file, files, files_by_name, sites, ids, meanings, call, has_source }
    }

    /// Starts on a function's text. Returns what stands for its lines until one is known.
    pub fn enter(&mut self, call: Option<SiteId>) -> Option<SiteId> {
        (self.meanings, self.call) = (FxHashMap::default(), call);
        call.filter(|_| self.has_source)
    }

    pub fn in_module(&self, at: Position) -> Site {
        Site::new(&self.module_file, at.line as u32)
    }

    /// For an instruction that has no line of source.
    pub fn id_in_module(&mut self, at: Position) -> SiteId {
        self.id(None, at.line as u32, self.call)
    }

    /// What a library does counts as the line that it was inlined at. `None` if that is unknown.
    pub fn follow(&mut self, location: &Location) -> Option<SiteId> {
        let mut caller = self.call;
        // `inlined_at` names a place and not a call, so it means the latest `.loc` with that place.
        if let Some(outer @ [file, line, _]) = location.inlined_at {
            let known = self.meanings.get(&outer).copied();
            caller = known.unwrap_or_else(|| self.users_line(file, line, caller)).or(caller);
        } else {
            for (name, line) in location.noted_callers.iter().rev() {
                let file = self.files_by_name.get(&**name).copied().flatten();
                caller = file.and_then(|file| self.users_line(file, *line, caller)).or(caller);
            }
        }
        let [file, line, _] = location.own;
        let id = self.users_line(file, line, caller).or(caller.filter(|_| caller != self.call));
        self.meanings.insert(location.own, id);
        self.has_source |= id.is_some();
        id
    }

    fn users_line(&mut self, file: u32, line: u32, caller: Option<SiteId>) -> Option<SiteId> {
        (line != 0 && self.files.contains_key(&file)).then(|| self.id(Some(file), line, caller))
    }

    /// Compilers disagree on where columns start, so a report marks the whole line.
    fn id(&mut self, file: Option<u32>, line: u32, caller: Option<SiteId>) -> SiteId {
        *self.ids.entry((file, line, caller)).or_insert_with(|| {
            let site = Site::new(file.map_or(&*self.module_file, |it| self.files[&it]), line);
            match caller.map(|id| (id, &self.sites[id])) {
                Some((id, caller)) if (&caller.file, caller.line) == (&site.file, line) => id,
                Some((_, caller)) => self.sites.push(site.called_from(caller)),
                None => self.sites.push(site),
            }
        })
    }

    pub fn malformed(&self, Position { line, column }: Position, cause: String) -> Error {
        Error::Ptx { file: self.module_file.clone(), line, column, cause }
    }
}
