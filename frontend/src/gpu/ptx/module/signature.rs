//! What a host must know of an entry to launch it.

use std::ops::Range;

use tilesim_isa::feature::Architecture;

use super::variables::extent;
use super::{Builder, Linkage, Lowering, PtxModule};
use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    /// The bytes of each, among those of all.
    pub parameters: Vec<Range<usize>>,
    pub static_shared_bytes: u32,
    /// Of the whole module's constant variables.
    pub constant_bytes: usize,
    /// The number of the module's `.target`, such as 90.
    pub architecture: u32,
    /// From `.maxntid` or `.reqntid`.
    pub max_threads: Option<u32>,
    /// From `.reqnctapercluster`.
    pub cluster: Option<[u32; 3]>,
    /// Whether a launch must have clusters.
    pub needs_cluster: bool,
    /// Whether it may run `griddepcontrol.wait`.
    pub may_wait_for_earlier_grids: bool,
    /// Whether it may run `griddepcontrol.launch_dependents`.
    pub may_start_later_grids: bool,
    /// Whether it may run a fence or an acquiring access, without which an atomic orders nothing.
    pub may_acquire: bool,
}

impl PtxModule {
    /// Whether the module defines an entry with exactly this symbol.
    pub fn has_entry(&self, symbol: &str) -> bool {
        let function = self.globals.functions.get(symbol).map(|&at| &self.syntax.functions[at]);
        function.is_some_and(|it| it.is_entry && it.body.is_some())
    }

    pub fn signature(&self, name: &str) -> Result<Signature, Error> {
        let entry = &self.syntax.functions[self.find_entry(name)?];
        let (mut builder, mut linkage) = (Builder::new(self.chip), Linkage::new(self));
        let mut lowering = Lowering::new(&mut builder, Some(&mut linkage));
        let (mut parameters, mut end) = (Vec::new(), 0usize);
        for formal in &entry.parameters {
            let (bytes, alignment) = extent(formal).map_err(|it| lowering.locate(it, formal.at))?;
            let start = end.next_multiple_of(alignment as usize);
            end = start + bytes.min(1 << 20) as usize;
            parameters.push(start..end);
        }
        lowering.link(entry).map_err(|refusal| lowering.locate(refusal, entry.at))?;
        let sizes = |name: &str| {
            let given = entry.directives.get(name)?;
            Some(std::array::from_fn(|axis| given.get(axis).copied().unwrap_or(1)))
        };
        let (threads, cluster) =
            (sizes(".reqntid").or(sizes(".maxntid")), sizes(".reqnctapercluster"));
        let constants = self.syntax.variables.iter().filter(|it| it.space == "const");
        Ok(Signature {
            constant_bytes: constants
                .filter_map(|it| Some(extent(it).ok()?.0 as usize))
                .fold(0, usize::saturating_add),
            architecture: Architecture::named(&self.syntax.target.0).map_or(0, |it| it.number),
            parameters,
            static_shared_bytes: linkage.layout.static_shared_bytes,
            max_threads: threads.map(|it: [u32; 3]| it.into_iter().fold(1, u32::saturating_mul)),
            cluster,
            needs_cluster: entry.directives.contains_key(".explicitcluster"),
            may_wait_for_earlier_grids: linkage.layout.waits_for_earlier_grids,
            may_start_later_grids: linkage.layout.starts_later_grids,
            may_acquire: linkage.layout.acquires,
        })
    }
}
