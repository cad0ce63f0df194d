//! What the TPU compiler would refuse to compile. docs/reference/tpu-compiler.md lists the rules.
//!
//! But for those of `documented`, each rule comes from the compiler's recorded verdicts, and stays
//! silent where they do not reach.

mod access;
mod capacity;
mod documented;
mod elements;
mod indices;
mod layout;
mod live;
mod vectors;

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::Program;
use tilesim_isa::{Site, SiteId};

use self::indices::Indices;
use self::layout::Layout;
use crate::mlir::{Module, Operation, Type, Value};

/// One reason why a kernel would not compile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub site: Site,
    /// Whether the kernel runs out of a memory, rather than asks for what the chip cannot do.
    pub is_over_capacity: bool,
    pub message: String,
    pub buffer: Option<String>,
    pub notes: Vec<String>,
    pub help: String,
}

impl Refusal {
    fn new(message: impl Into<String>, help: impl Into<String>) -> Refusal {
        Refusal {
            site: Site::default(),
            is_over_capacity: false,
            message: message.into(),
            buffer: None,
            notes: Vec::new(),
            help: help.into(),
        }
    }

    fn because(mut self, note: impl Into<String>) -> Refusal {
        self.notes.push(note.into());
        self
    }

    /// Quotes the compiler, so that a search for its error finds the same cause.
    fn worded(self, phrase: &str) -> Refusal {
        self.because(format!("the TPU compiler's words: \"{phrase}\""))
    }
}

type Verdict = Result<(), Box<Refusal>>;

fn refuse(refusal: Refusal) -> Verdict {
    Err(Box::new(refusal))
}

/// What the compiler knows about a kernel.
struct Compiler<'a, 't> {
    module: &'a Module<'t>,
    program: &'a Program,
    chip: &'a Tpu,
    /// The kernel's references, one for each of the program's parameters.
    parameters: &'a [Value],
    indices: Indices,
    layouts: FxHashMap<Value, Layout>,
    /// Results of reductions along lanes, which still have an element in each row of a register.
    columns: FxHashSet<Value>,
}

/// `program` is `module` lowered, so the module is well formed.
pub(super) fn find(module: &Module, program: &Program, chip: &Tpu) -> Vec<Refusal> {
    let kernel = module.functions().find(|op| op.attribute("dimension_semantics").is_some());
    let Some(body) = kernel.and_then(|kernel| kernel.regions.first()) else { return Vec::new() };
    let first = body.arguments.len().saturating_sub(program.parameters.len());
    let mut compiler = Compiler {
        module,
        program,
        chip,
        parameters: &body.arguments[first..],
        indices: Indices::new(module, body),
        layouts: FxHashMap::default(),
        columns: FxHashSet::default(),
    };
    let code = live::operations(module, body, &compiler.indices);
    let mut verdicts = compiler.lay_out_parameters();
    for live in &code {
        compiler.lay_out(live.op);
        verdicts.push((live.op.site, compiler.operation(live.op)));
    }
    verdicts.push((program.call_site, compiler.operand_types()));
    if !chip.has_recorded_refusals {
        verdicts.clear();
    }
    verdicts.extend(code.iter().map(|live| (live.op.site, compiler.documented(live.op))));
    verdicts.extend(compiler.capacity(&code));
    let mut sites = FxHashSet::default();
    let placed = |(site, verdict): (SiteId, Verdict)| {
        let refusal = *verdict.err().filter(|r| sites.insert((site, r.is_over_capacity)))?;
        Some(Refusal { site: program.sites[site].clone(), ..refusal })
    };
    verdicts.into_iter().filter_map(placed).collect()
}

impl<'t> Compiler<'_, 't> {
    fn operation(&mut self, op: &Operation) -> Verdict {
        self.track_columns(op);
        self.element_types(op)?;
        self.vector_operation(op)?;
        self.memory_operation(op)
    }

    /// The type of a scalar, or of the elements of a vector or a reference.
    fn element(&self, value: Value) -> &Type<'t> {
        match self.module.type_of(value) {
            Type::MemRef(memref) => &memref.element,
            other => other.scalar(),
        }
    }

    fn bits(&self, value: Value) -> u64 {
        match self.element(value) {
            Type::Int(bits) => (*bits).into(),
            Type::Float(format) => format.bits().into(),
            _ => 32,
        }
    }

    /// How many elements share a word.
    fn packing(&self, value: Value) -> u64 {
        (32 / self.bits(value).max(1)).max(1)
    }

    /// Empty for a scalar.
    fn vector_shape(&self, value: Value) -> &[u64] {
        match self.module.type_of(value) {
            Type::Vector(shape, _) => shape,
            _ => &[],
        }
    }

    /// A dynamic size is absent.
    fn reference_shape(&self, value: Value) -> &[Option<u64>] {
        match self.module.type_of(value) {
            Type::MemRef(memref) => &memref.shape,
            _ => &[],
        }
    }
}
