//! What each name means where it is used.

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::SharedId;

use super::Label;

#[derive(Clone, Copy)]
pub(super) enum Symbol<'p> {
    /// With its declared width. 128 bits take two registers.
    Register {
        index: usize,
        bits: u32,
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
}

#[derive(Default)]
struct Scope<'p> {
    parent: Option<usize>,
    names: FxHashMap<&'p str, Symbol<'p>>,
    /// For `name<count>`: the count, the first one's index, and their width.
    numbered: FxHashMap<&'p str, (u32, usize, u32)>,
}

/// Closed scopes are kept, since a function's blocks are not lowered in the order of their text.
#[derive(Default)]
pub(super) struct Scopes<'p> {
    all: Vec<Scope<'p>>,
    pub current: Option<usize>,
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

    pub fn declare_registers(
        &mut self,
        name: &'p str,
        count: Option<u32>,
        index: usize,
        bits: u32,
    ) {
        match count {
            Some(count) => _ = self.innermost().numbered.insert(name, (count, index, bits)),
            None => self.declare(name, Symbol::Register { index, bits }),
        }
    }

    pub fn find(&self, name: &str) -> Option<Symbol<'p>> {
        let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let numbered = |scope: &Scope| {
            (stem.len()..name.len()).take(16).find_map(|length| {
                let &(count, first, bits) = scope.numbered.get(&name[..length])?;
                let number = name[length..].parse::<u32>().ok().filter(|&number| number < count)?;
                Some(Symbol::Register {
                    index: first + (number * bits.div_ceil(64)) as usize,
                    bits,
                })
            })
        };
        let mut chain = std::iter::successors(self.current, |&at| self.all[at].parent);
        chain.find_map(|at| {
            self.all[at].names.get(name).copied().or_else(|| numbered(&self.all[at]))
        })
    }
}
