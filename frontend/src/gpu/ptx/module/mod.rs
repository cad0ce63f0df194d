//! Lowers one entry of a whole module, with every call inlined but the recursive ones.

mod call;
mod carried;
mod flow;
mod function;
mod globals;
mod legality;
mod libraries;
mod loaded;
mod parameters;
mod producer;
mod recursion;
mod runtime;
mod signature;
mod sites;
mod stack;
mod variables;

use tilesim_isa::gpu::{Device, LANES, Program, RegisterBounds, Shape, SharedBuffer};
use tilesim_isa::target::Gpu;
use tilesim_isa::{Producer, Site, Unsupported};

use self::call::Frame;
pub use self::globals::Global;
use self::loaded::Key;
pub use self::loaded::{Bound, PtxModule};
pub use self::signature::Signature;
use self::sites::Locations;
use self::variables::Layout;
use super::{Builder, Lowering, Refusal};
use crate::Error;
use crate::gpu::builder::PointerUse;
use crate::ptx::{Function, Instruction, Position, for_each_statement};

/// Those of an entry that are checked, or that change nothing here (11.4, 11.7).
const DIRECTIVES: [&str; 12] = [
    "blocksareclusters",
    "explicitcluster",
    "language",
    "maxclusterrank",
    "maxnctapersm",
    "maxnreg",
    "maxntid",
    "minnctapersm",
    "minperctamemory",
    "noreturn",
    "reqnctapercluster",
    "reqntid",
];

/// What the functions of one kernel share.
pub(super) struct Linkage<'p> {
    module: &'p PtxModule,
    /// Those that a pointer may lead to, with their addresses.
    callbacks: Vec<(&'p Function, u64)>,
    locations: Locations<'p>,
    layout: Layout<'p>,
    /// The calls that are being lowered, outermost first. The entry is not among them.
    frames: Vec<Frame<'p>>,
    /// By name, whether a function can come to call itself.
    is_recursive: rustc_hash::FxHashMap<&'p str, bool>,
    /// Counts the statements that have been read, again for each call.
    work: usize,
    /// The work up to which the process is known to have enough memory.
    affordable_work: usize,
}

impl<'p> Linkage<'p> {
    fn new(module: &'p PtxModule) -> Self {
        Linkage {
            module,
            callbacks: Vec::new(),
            locations: Locations::new(&module.syntax, module.file.clone()),
            layout: Layout::default(),
            frames: Vec::new(),
            is_recursive: Default::default(),
            work: 0,
            affordable_work: 0,
        }
    }

    fn function(&self, name: &str) -> Option<&'p Function> {
        self.module.globals.functions.get(name).map(|&at| &self.module.syntax.functions[at])
    }
}

/// A program that lacks its grid, its parameters and its buffers. `launch` is the first one's line.
fn lower_entry(
    module: &PtxModule,
    key: &Key,
    launch: &Site,
) -> Result<(Program, PointerUse), Error> {
    let (entry, chip) = (&module.syntax.functions[key.entry], module.chip);
    let mut linkage = Linkage::new(module);
    if let Some(name) = entry.directives.keys().find(|name| !DIRECTIVES.contains(&&name[1..])) {
        let (what, site) =
            (format!("the directive `{name}`"), linkage.locations.in_module(entry.at));
        return Err(Unsupported { what, site }.into());
    }
    let (mut builder, &Key { cluster, block, shared_bytes, .. }) = (Builder::new(chip), key);
    builder.shape = Shape { grid: Shape::MAX_GRID, cluster, block, shared_bytes };
    (builder.knows_grid, builder.keeps_exchanges) = (false, true);
    builder.has_explicit_cluster = entry.directives.contains_key(".reqnctapercluster")
        || entry.directives.contains_key(".explicitcluster");
    let site = linkage.locations.sites.push(launch.clone());

    let mut lowering = Lowering::new(&mut builder, Some(&mut linkage));
    lowering.builder.site = site;
    let lowered = lowering.link(entry).and_then(|()| lowering.kernel(entry, &key.offsets));
    lowered.map_err(|refusal| lowering.locate(refusal, entry.at))?;
    let Linkage { locations, mut layout, .. } = linkage;
    for SharedBuffer { name, .. } in &mut layout.shared_buffers {
        if module.producer == Producer::Triton && name == SharedBuffer::TRITONS_SYMBOL {
            *name = SharedBuffer::TRITONS_NAME.into();
        }
    }
    builder.contract().map_err(|(site, what)| Unsupported {
        what: what.into(),
        site: locations.sites[site].clone(),
    })?;
    let (shape, uses) = (builder.shape, builder.pointer_use(&key.pointers));
    let local_arrays = std::mem::take(&mut builder.local_arrays).into_list();
    let code = builder.finish();
    let program = Program {
        chip,
        device: Device::ALONE,
        shape,
        instructions: code.instructions,
        slots: code.slots,
        constants: code.constants,
        stand_ins: code.stand_ins,
        local_bytes: layout.most_local_bytes,
        local_arrays,
        register_bounds: register_bounds(entry, chip),
        residency: Default::default(),
        constant_window: module.globals.constant_window.clone(),
        parameters: Vec::new(),
        global_buffers: Vec::new(),
        address_map: Default::default(),
        statics: Vec::new(),
        is_ptx: true,
        producer: module.producer,
        shared_buffers: layout.shared_buffers,
        tmem_buffers: Vec::new(),
        site,
        sites: locations.sites,
    };
    Ok((program, uses))
}

fn register_bounds(entry: &Function, chip: &Gpu) -> RegisterBounds {
    let stated = |name: &str| {
        let numbers = entry.directives.get(name).filter(|numbers| !numbers.is_empty())?;
        Some(numbers.iter().copied().fold(1, u32::saturating_mul))
    };
    let warps = stated(".reqntid").or(stated(".maxntid")).map(|it| it.div_ceil(LANES as u32));
    let with_neighbours = |warps: u32| {
        let all = warps.saturating_mul(stated(".minnctapersm").unwrap_or(1));
        // `ptxas` ignores a request for more blocks than could ever be resident.
        if all > chip.threads_per_multiprocessor / LANES as u32 { warps } else { all }
    };
    RegisterBounds { per_thread: stated(".maxnreg"), resident_warps: warps.map(with_neighbours) }
}

/// The function or the pointer that an instruction calls.
fn callee(instruction: &Instruction) -> Option<&str> {
    let operands = instruction.operands.iter().filter(|_| instruction.mnemonic() == "call");
    operands.into_iter().find_map(|operand| match operand {
        crate::ptx::Operand::Name(name) => Some(&**name),
        _ => None,
    })
}

impl<'p> Lowering<'_, 'p> {
    /// The generic addresses of constant memory. An inline assembly has none.
    pub(super) fn constant_window(&self) -> std::ops::Range<u64> {
        self.linkage.as_ref().map_or(0..0, |linkage| linkage.module.globals.constant_window.clone())
    }

    fn linkage(&mut self) -> &mut Linkage<'p> {
        self.linkage.as_mut().expect("an inline assembly never comes here")
    }

    /// What is malformed gets its place in the PTX, and anything else the line of the source.
    fn locate(&mut self, refusal: Refusal, at: Position) -> Error {
        let id = self.builder.site;
        let locations = &self.linkage().locations;
        let site: Site = locations.sites[id].clone();
        match refusal {
            Refusal::Located(error) => error,
            Refusal::Invalid(cause) => locations.malformed(at, cause),
            Refusal::Unsupported(what) => Unsupported { what, site }.into(),
            Refusal::Lacks(feature) => {
                Error::Refused { cause: feature.lacked(), by: "`ptxas`", site }
            }
            Refusal::Assembler(cause) => Error::Refused { cause, by: "`ptxas`", site },
            Refusal::TensorMap(cause) => Error::TensorMap { cause, site },
        }
    }
}
