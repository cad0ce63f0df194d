//! The dotted parts of an opcode. Lowering takes those it understands, and none may remain.

use tilesim_isa::gpu::Space;
use tilesim_isa::gpu::alu::Number;
use tilesim_isa::gpu::semantics::{Ordering, Scope, Semantics};
use tilesim_isa::number::Float;

use super::{Lowered, unknown_form};

#[derive(Clone)]
pub(super) struct Modifiers<'p>(Vec<&'p str>);

impl<'p> Modifiers<'p> {
    /// The instruction's name, and its modifiers.
    pub fn split(opcode: &'p str) -> (&'p str, Self) {
        let mut parts = opcode.split('.');
        (parts.next().unwrap_or_default(), Modifiers(parts.collect()))
    }

    pub fn are_all_taken(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a modifier that the instruction means without saying so.
    pub fn imply(&mut self, name: &'p str) {
        self.0.push(name);
    }

    pub fn take_all(&mut self) {
        self.0.clear();
    }

    /// Takes the first modifier that `parse` accepts.
    pub fn take_with<T>(&mut self, parse: impl Fn(&'p str) -> Option<T>) -> Option<T> {
        let (at, parsed) =
            self.0.iter().enumerate().find_map(|(at, part)| Some((at, parse(part)?)))?;
        self.0.remove(at);
        Some(parsed)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains(&name)
    }

    pub fn take(&mut self, name: &str) -> bool {
        self.take_any(&[name]).is_some()
    }

    pub fn take_any(&mut self, names: &[&str]) -> Option<&'p str> {
        self.take_with(|part| names.contains(&part).then_some(part))
    }

    /// Takes those of `names` that are there: they change nothing, or are the only choice.
    pub fn allow(&mut self, names: &[&str]) {
        self.0.retain(|part| !names.contains(part));
    }

    pub fn choose<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.take_with(|part| choices.iter().find(|choice| choice.0 == part).map(|choice| choice.1))
    }

    pub fn require<T: Copy>(&mut self, choices: &[(&str, T)]) -> Lowered<T> {
        self.choose(choices).map_or_else(unknown_form, Ok)
    }

    /// The modifier that follows the name, such as the `arrive` of `mbarrier.arrive`.
    pub fn verb(&mut self) -> &'p str {
        self.take_with(Some).unwrap_or_default()
    }

    pub fn ty(&mut self) -> Lowered<PtxType> {
        self.take_with(PtxType::named).map_or_else(unknown_form, Ok)
    }

    /// A count with a prefix, such as `x4` or `v2`.
    pub fn count(&mut self, prefix: char) -> Option<usize> {
        self.take_with(|part| part.strip_prefix(prefix)?.parse::<u16>().ok()).map(usize::from)
    }

    pub fn space(&mut self) -> Space {
        let space = self.take_with(|part| match part {
            "shared" | "shared::cta" | "shared::cluster" => Some(Space::Shared),
            "global" | "const" => Some(Space::Generic),
            "local" => Some(Space::Local),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    /// The `.sem` and the `.scope`, or for each the instruction's `default`.
    pub fn semantics(&mut self, default: Semantics) -> Semantics {
        let scope = self.choose(&[
            ("cta", Scope::Block),
            ("cluster", Scope::Cluster),
            ("gpu", Scope::Device),
            ("sys", Scope::System),
        ]);
        let ordering = self.choose(&[
            ("weak", Ordering::Weak),
            ("nc", Ordering::NonCoherent),
            ("volatile", Ordering::Volatile),
            ("relaxed", Ordering::Relaxed),
            ("acquire", Ordering::Acquire),
            ("release", Ordering::Release),
            ("acq_rel", Ordering::AcquireRelease),
            ("sc", Ordering::Sequential),
        ]);
        match ordering.unwrap_or(default.ordering) {
            Ordering::Volatile => Semantics::new(Ordering::Volatile, Scope::System),
            ordering => Semantics::new(ordering, scope.unwrap_or(default.scope)),
        }
    }

    /// Takes the hints on caching, which affect only speed, and drops the operand of one.
    pub fn without_cache_hints<'o, T>(&mut self, operands: &'o [T]) -> &'o [T] {
        let has_policy = self.take("L2::cache_hint");
        self.0.retain(|part| !part.starts_with("L1::") && !part.starts_with("L2::"));
        &operands[..operands.len().saturating_sub(has_policy.into())]
    }

    /// Whether the instruction is for a block pair.
    pub fn paired(&mut self) -> bool {
        self.choose(&[("cta_group::1", false), ("cta_group::2", true)]).unwrap_or(false)
    }
}

/// A register's worth of `count` numbers. Untyped bits and predicates count as unsigned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct PtxType {
    pub number: Number,
    pub count: u32,
}

impl PtxType {
    pub fn named(name: &str) -> Option<PtxType> {
        let (name, count) = match name {
            "u8x4" | "s8x4" => (&name[..2], 4),
            _ => name.strip_suffix("x2").map_or((name, 1), |single| (single, 2)),
        };
        let number = match name {
            "pred" => Number::Unsigned(1),
            "b128" => Number::Unsigned(128),
            "f64" => Number::Float(Float::F64),
            "f32" => Number::Float(Float::F32),
            "f16" => Number::Float(Float::F16),
            "bf16" => Number::Float(Float::Bf16),
            "e4m3" => Number::Float(Float::E4m3),
            "e5m2" => Number::Float(Float::E5m2),
            _ => match name.split_at_checked(1)? {
                ("s", bits @ ("8" | "16" | "32" | "64")) => Number::Signed(bits.parse().ok()?),
                ("u" | "b", bits @ ("8" | "16" | "32" | "64")) => {
                    Number::Unsigned(bits.parse().ok()?)
                }
                _ => return None,
            },
        };
        (count == 1 || number.bits() <= 32).then_some(PtxType { number, count })
    }

    pub fn bits(self) -> u32 {
        self.number.bits() * self.count
    }

    pub fn is_signed(self) -> bool {
        matches!(self.number, Number::Signed(_))
    }
}
