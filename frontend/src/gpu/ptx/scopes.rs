//! What each name means where it is used.

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::SharedId;

use super::{Label, Scalar};
use crate::ptx::{Variable, element_number};

#[derive(Clone, Copy)]
pub(super) enum Symbol<'p> {
    /// With its declared width. 128 bits take two registers.
    Register {
        index: usize,
        bits: u32,
    },
    /// A register of a vector type, whose elements have `bits` each and follow each other.
    Vector {
        index: usize,
        bits: u32,
        length: usize,
    },
    Label(Label),
    Targets(&'p [String]),
    Variable(Place),
}

/// A variable's address.
#[derive(Clone, Copy)]
pub(super) enum Place {
    /// Of a global or constant variable, or a function.
    Generic(u64),
    /// From the start of a kernel's parameters.
    Parameter(u32),
    /// From the start of the block's shared memory.
    Shared(u32, SharedId),
    /// The parameters of calls are here too.
    Local(u32),
    /// So far past a local address: in a recursive function, each call has its own variables.
    Frame(Scalar, u32),
}

impl Symbol<'_> {
    /// The indices of the registers that it stands for.
    pub fn registers(self) -> std::ops::Range<usize> {
        match self {
            Symbol::Register { index, bits } => index..index + bits.div_ceil(64) as usize,
            Symbol::Vector { index, length, .. } => index..index + length,
            _ => 0..0,
        }
    }
}

#[derive(Default)]
struct Scope<'p> {
    parent: Option<usize>,
    names: FxHashMap<&'p str, Symbol<'p>>,
    /// For `name<count>`: the count, and the first one.
    numbered: FxHashMap<&'p str, (u32, Symbol<'p>)>,
    declarations: FxHashMap<&'p str, &'p Variable>,
}

/// Closed scopes are kept, since a function's blocks are not lowered in the order of their text.
#[derive(Default)]
pub(super) struct Scopes<'p> {
    all: Vec<Scope<'p>>,
    pub current: Option<usize>,
    pub has_vectors: bool,
}

impl<'p> Scopes<'p> {
    pub fn open(&mut self) {
        self.all.push(Scope { parent: self.current, ..Scope::default() });
        self.current = Some(self.all.len() - 1);
    }

    pub fn close(&mut self) {
        self.current = self.current.and_then(|current| self.all[current].parent);
    }

    fn innermost(&mut self) -> &mut Scope<'p> {
        &mut self.all[self.current.expect("a scope is open")]
    }

    pub fn declare(&mut self, name: &'p str, symbol: Symbol<'p>) {
        self.innermost().names.insert(name, symbol);
    }

    pub fn declare_variable(&mut self, variable: &'p Variable, place: Place) {
        self.declare(&variable.name, Symbol::Variable(place));
        self.innermost().declarations.insert(&variable.name, variable);
    }

    pub fn declare_registers(&mut self, name: &'p str, count: Option<u32>, first: Symbol<'p>) {
        self.has_vectors |= matches!(first, Symbol::Vector { .. });
        match count {
            Some(count) => _ = self.innermost().numbered.insert(name, (count, first)),
            None => self.declare(name, first),
        }
    }

    /// From the innermost outwards.
    fn chain(&self) -> impl Iterator<Item = &Scope<'p>> {
        std::iter::successors(self.current, |&at| self.all[at].parent).map(|at| &self.all[at])
    }

    pub fn declaration(&self, name: &str) -> Option<&'p Variable> {
        self.chain().find(|scope| scope.names.contains_key(name))?.declarations.get(name).copied()
    }

    pub fn find(&self, name: &str) -> Option<Symbol<'p>> {
        if self.has_vectors
            && let Some((vector, suffix)) = name.rsplit_once('.')
            && let Some(Symbol::Vector { index, bits, length }) = self.find_whole(vector)
        {
            let number = element_number(suffix).filter(|&number| number < length)?;
            return Some(Symbol::Register { index: index + number, bits });
        }
        self.find_whole(name)
    }

    fn find_whole(&self, name: &str) -> Option<Symbol<'p>> {
        let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let numbered = |scope: &Scope<'p>| {
            (stem.len()..name.len()).take(16).find_map(|length| {
                let (count, mut symbol) = *scope.numbered.get(&name[..length])?;
                let number = name[length..].parse::<u32>().ok().filter(|&number| number < count)?;
                let skipped = number as usize * symbol.registers().len();
                if let Symbol::Register { index, .. } | Symbol::Vector { index, .. } = &mut symbol {
                    *index += skipped;
                }
                Some(symbol)
            })
        };
        self.chain().find_map(|scope| scope.names.get(name).copied().or_else(|| numbered(scope)))
    }
}
