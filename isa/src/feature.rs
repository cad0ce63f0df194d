//! Which GPUs have which instructions. The lowering and the launch ask here.
//!
//! It follows the "Target ISA Notes" of the PTX manual.

use self::Feature::*;
use self::Suffix::{Family, Plain, Specific};

/// Instructions that come and go together from one architecture to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    CpAsync,
    Mbarrier,
    Redux,
    /// Bulk copies and asynchronous stores, with their proxy and their mbarriers' counts of bytes.
    Tma,
    Clusters,
    Elect,
    GridDependencies,
    Multimem,
    StoreMatrix,
    TensorMapReplace,
    SetMaxRegisters,
    Wgmma,
    ClusterLaunchControl,
    TmaGather,
    BulkStore,
    Tcgen05,
    TmaScatter,
    /// Tensor maps with 4-bit or 6-bit elements, with swizzle atoms, or with a wide im2col box.
    TmaSubBytes,
    /// Loads of those elements and with those atoms that say `.shared::cluster`.
    TmaSubBytesToCluster,
    /// The 96-byte swizzle, and stores of half a row of 6-bit elements.
    TmaRows96,
    /// `ldmatrix` and `stmatrix` of 8-bit elements.
    ByteMatrices,
    FloatRedux,
    TmemReduction,
    /// `tcgen05.mma.kind::i8`
    Tcgen05Integers,
    /// `tcgen05.mma` with K = 96, and the absolute leading addresses that go with it.
    Tcgen05K96,
}

/// A set of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features(u64);

pub const SM_80: Features = Features(0).with(&[CpAsync, Mbarrier, Redux]);
const SM_90: Features =
    SM_80.with(&[Tma, Clusters, Elect, GridDependencies, Multimem, StoreMatrix]);
pub const SM_90A: Features = SM_90.with(&[TensorMapReplace, SetMaxRegisters, Wgmma]);
const SM_100: Features = SM_90.with(&[ClusterLaunchControl, TmaGather, TmaSubBytes, BulkStore]);
/// What the families of both the data centre's and the desktop's Blackwell add.
const BLACKWELL: Features = SM_100.with(&[TensorMapReplace, SetMaxRegisters, ByteMatrices]);
const SM_100F: Features = BLACKWELL.with(&[Tcgen05, TmaScatter, TmaSubBytesToCluster, FloatRedux]);
pub const SM_100A: Features = SM_100F.with(&[Tcgen05Integers]);
const SM_103F: Features = SM_100F.with(&[TmemReduction]);
pub const SM_103A: Features = SM_103F.with(&[TmaRows96, Tcgen05K96]);
const SM_120F: Features = BLACKWELL;
pub const SM_120A: Features = SM_120F;

/// Oldest first, each with its generation.
const ARCHITECTURES: &[(Architecture, &str, Features)] = &[
    (Architecture { number: 80, suffix: Plain }, "Ampere", SM_80),
    (Architecture { number: 90, suffix: Plain }, "Hopper", SM_90),
    (Architecture { number: 90, suffix: Specific }, "Hopper", SM_90A),
    (Architecture { number: 100, suffix: Plain }, "Blackwell", SM_100),
    (Architecture { number: 100, suffix: Specific }, "Blackwell", SM_100A),
    (Architecture { number: 100, suffix: Family }, "Blackwell", SM_100F),
    (Architecture { number: 103, suffix: Specific }, "Blackwell", SM_103A),
    (Architecture { number: 103, suffix: Family }, "Blackwell", SM_103F),
    (Architecture { number: 120, suffix: Specific }, "Blackwell", SM_120A),
    (Architecture { number: 120, suffix: Family }, "Blackwell", SM_120F),
];

impl Features {
    const fn with(self, more: &[Feature]) -> Features {
        match more {
            [] => self,
            [first, rest @ ..] => Features(self.0 | 1 << *first as u32).with(rest),
        }
    }

    pub fn has(self, feature: Feature) -> bool {
        self.0 >> feature as u32 & 1 == 1
    }
}

impl Feature {
    /// The oldest architecture that has it, and that one's family.
    pub fn introduced_in(self) -> (Architecture, &'static str) {
        let row = ARCHITECTURES.iter().find(|row| row.2.has(self));
        row.map(|row| (row.0, row.1)).expect("some architecture has every feature")
    }

    /// The message for a chip without it.
    pub fn lacked(self) -> String {
        let what = match self {
            Wgmma => "`wgmma`, which only Hopper has",
            Tcgen05 => "`tcgen05` and tensor memory, which need Blackwell",
            Tcgen05Integers => "`tcgen05.mma.kind::i8`, which needs sm_100a",
            Tcgen05K96 => "K = 96 and absolute leading addresses, which need sm_103a",
            TmemReduction => "`tcgen05.ld.red`, which needs sm_103a",
            ClusterLaunchControl => "cluster launch control, which needs Blackwell",
            TmaGather | TmaScatter => "TMA gathers and scatters, which need Blackwell",
            ByteMatrices => "`ldmatrix` and `stmatrix` of bytes, which need Blackwell",
            Tma => "TMA, with its proxy fence and its waits, which need Hopper or later",
            Clusters => "clusters, which need Hopper or later",
            Elect => "`elect`, which needs Hopper or later",
            StoreMatrix => "`stmatrix`, which needs Hopper or later",
            SetMaxRegisters => "`setmaxnreg`, which needs Hopper or later",
            FloatRedux => "`redux.sync.f32`, which needs sm_100a or sm_103a",
            _ => &format!("an instruction that needs {}", self.introduced_in().1),
        };
        format!("the target lacks {what}")
    }
}

/// What a module's `.target` names, such as `sm_90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Architecture {
    pub number: u32,
    pub suffix: Suffix,
}

/// The letter after an architecture's number, which trades later chips for more features.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suffix {
    /// Runs on every later chip.
    Plain,
    /// `f`: runs on the later chips of the same major version.
    Family,
    /// `a`: runs on that chip alone.
    Specific,
}

impl std::fmt::Display for Architecture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "sm_{}{}", self.number, ["", "f", "a"][self.suffix as usize])
    }
}

impl Architecture {
    pub fn named(name: &str) -> Option<Architecture> {
        let name = name.strip_prefix("sm_")?;
        let (number, suffix) = match (name.strip_suffix('a'), name.strip_suffix('f')) {
            (Some(number), _) => (number, Specific),
            (_, Some(number)) => (number, Family),
            _ => (name, Plain),
        };
        Some(Architecture { number: number.parse().ok()?, suffix })
    }

    /// Whether a module for this runs wherever one for `other` does.
    pub fn runs_on(self, other: Architecture) -> bool {
        self.number <= other.number
            && match self.suffix {
                Plain => true,
                Family => other.suffix != Plain && self.number / 10 == other.number / 10,
                Specific => self == other,
            }
    }

    /// Such as Hopper.
    pub fn generation(self) -> Option<&'static str> {
        ARCHITECTURES.iter().find(|row| row.0.number == self.number).map(|row| row.1)
    }

    pub fn has(self, feature: Feature) -> bool {
        ARCHITECTURES.iter().any(|row| row.0.runs_on(self) && row.2.has(feature))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suffix_adds_features_that_no_other_architecture_inherits() {
        let has = |name, feature| Architecture::named(name).unwrap().has(feature);
        assert!(has("sm_90a", Wgmma) && !has("sm_90", Wgmma) && !has("sm_100a", Wgmma));
        assert!(has("sm_100", Tma) && !has("sm_89", Tma) && has("sm_89", CpAsync));
    }

    #[test]
    fn a_suffix_decides_which_later_chips_run_a_module() {
        let chips = |module| {
            let named = |name| Architecture::named(name).unwrap();
            ["sm_90a", "sm_100a", "sm_103a", "sm_120a"].map(|it| named(module).runs_on(named(it)))
        };
        assert_eq!(chips("sm_100"), [false, true, true, true]);
        assert_eq!(chips("sm_100f"), [false, true, true, false]);
        assert_eq!(chips("sm_100a"), [false, true, false, false]);
        assert_eq!(chips("sm_103f"), [false, false, true, false]);
    }
}
