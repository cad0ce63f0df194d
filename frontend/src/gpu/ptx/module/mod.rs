//! Lowers one entry of a whole module, with every call inlined.

mod call;
mod carried;
mod flow;
mod function;
mod legality;
mod parameters;
mod sites;
mod variables;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::{Device, Program, Shape};
use tilesim_isa::target::Gpu;
use tilesim_isa::{Site, Unsupported};

use self::call::Frame;
use self::sites::Locations;
use self::variables::Layout;
use super::{Builder, Lowering, Refusal};
use crate::ptx::{Function, Instruction, Module, Position, Statement, parse_module};
use crate::{Error, Launch, PtxCall};

/// Those of an entry that are checked, or that change nothing here (11.4, 11.7).
const DIRECTIVES: [&str; 10] = [
    "blocksareclusters",
    "explicitcluster",
    "maxclusterrank",
    "maxnctapersm",
    "maxnreg",
    "maxntid",
    "minnctapersm",
    "noreturn",
    "reqnctapercluster",
    "reqntid",
];

/// What the functions of one kernel share.
pub(super) struct Linkage<'p> {
    /// By name. A definition replaces a declaration.
    functions: FxHashMap<&'p str, &'p Function>,
    /// Those that a pointer may lead to, with their addresses.
    callbacks: Vec<(&'p Function, u64)>,
    locations: Locations<'p>,
    layout: Layout<'p>,
    /// The calls that are being lowered, outermost first. The entry is not among them.
    frames: Vec<Frame<'p>>,
    /// Counts the statements that have been read, again for each call.
    work: usize,
}

pub(in crate::gpu) fn lower_module(
    launch: &Launch,
    call: &PtxCall,
    chip: &'static Gpu,
) -> Result<Program, Error> {
    call.check_version().map_err(Error::Call)?;
    if !launch.inputs.is_empty() || !launch.mesh.is_empty() {
        return Err(Error::Call("a PTX launch has neither `inputs` nor a mesh".into()));
    }
    let file = call.file().to_owned();
    let module = parse_module(&launch.module).map_err(|error| Error::Ptx {
        file: file.clone(),
        line: error.line,
        column: error.column,
        cause: error.cause,
    })?;
    let (entry, mut locations) = (find_entry(&module, &call.entry)?, Locations::new(&module, file));
    legality::check(&module, chip, &mut locations)?;

    let mut builder = Builder::new(chip);
    builder.shape = parameters::shape(entry, call)?;
    builder.has_explicit_cluster = entry.directives.contains_key(".reqnctapercluster")
        || entry.directives.contains_key(".explicitcluster");
    let own_site = locations.in_module(entry.at);
    if let Some(name) = entry.directives.keys().find(|name| !DIRECTIVES.contains(&&name[1..])) {
        return Err(Unsupported { what: format!("the directive `{name}`"), site: own_site }.into());
    }
    let site =
        locations.id(if launch.call_site.is_known() { launch.call_site.clone() } else { own_site });
    let mut linkage = Linkage {
        functions: FxHashMap::default(),
        callbacks: Vec::new(),
        locations,
        layout: Layout::new(crate::gpu::global_buffers(launch)),
        frames: Vec::new(),
        work: 0,
    };
    let (defined, declared) =
        module.functions.iter().partition::<Vec<_>, _>(|it| it.body.is_some());
    linkage.functions.extend(declared.into_iter().chain(defined).map(|it| (&*it.name, it)));
    let (parameters, places) = parameters::pack(entry, call, &mut linkage, site)?;

    let mut lowering = Lowering::new(&mut builder, Some(&mut linkage));
    lowering.builder.site = site;
    let lowered = lowering.link(&module, entry).and_then(|()| lowering.kernel(entry, &places));
    lowered.map_err(|refusal| lowering.locate(refusal, entry.at))?;
    let Linkage { locations, layout, .. } = linkage;
    builder.contract().map_err(|(site, what)| Unsupported {
        what: what.into(),
        site: locations.sites[site].clone(),
    })?;
    let (shape, code): (Shape, _) = (builder.shape, builder.finish());
    Ok(Program {
        chip,
        device: Device::ALONE,
        shape,
        instructions: code.instructions,
        slots: code.slots,
        constants: code.constants,
        local_bytes: layout.most_local_bytes,
        parameters,
        global_buffers: layout.global_buffers,
        statics: layout.statics,
        is_ptx: true,
        shared_buffers: layout.shared_buffers,
        tmem_buffers: Vec::new(),
        site,
        sites: locations.sites,
    })
}

/// By its own name, or by the plain name of the only C++ function that has it.
fn find_entry<'m>(module: &'m Module, name: &str) -> Result<&'m Function, Error> {
    let entries = module.functions.iter().filter(|it| it.is_entry && it.body.is_some());
    let plain: Vec<_> =
        entries.clone().filter(|it| variables::plain_name(&it.name) == name).collect();
    let found = entries
        .clone()
        .find(|it| it.name == name)
        .or(plain.first().copied().filter(|_| plain.len() == 1));
    found.ok_or_else(|| {
        let names: Vec<_> = entries.map(|it| &it.name).collect();
        Error::Call(format!("the module has no entry `{name}`; its entries are {names:?}"))
    })
}

/// In the order of the text, and without the scopes themselves.
fn for_each_statement<'p>(body: &'p [Statement], visit: &mut impl FnMut(&'p Statement)) {
    for statement in body {
        match statement {
            Statement::Scope(inner) => for_each_statement(inner, visit),
            other => visit(other),
        }
    }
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
            Refusal::TensorMap(cause) => Error::TensorMap { cause, site },
        }
    }
}
