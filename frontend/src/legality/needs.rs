//! The targets and versions that have a form.

use tilesim_isa::feature::{Architecture, Suffix};

use super::either;
use crate::ptx::Version;

/// What a module's header names.
#[derive(Clone, Copy, Debug)]
pub(super) struct Platform {
    pub target: Architecture,
    pub version: Version,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Needs {
    /// Any one of them. None if any target will do.
    targets: [Option<Architecture>; 6],
    version: Version,
    /// Whether it assumes that a warp's threads run in lockstep (9.7.9.5).
    is_legacy: bool,
}

/// The version that introduced each target (11.1.2).
const TARGETS: [(Version, &str); 17] = [
    (Version(1, 0), "10 11 12 13"),
    (Version(2, 0), "20 21"),
    (Version(3, 0), "30 35"),
    (Version(4, 0), "32 37 50 52 53"),
    (Version(5, 0), "60 61 62"),
    (Version(6, 0), "70 72"),
    (Version(6, 3), "75"),
    (Version(7, 0), "80"),
    (Version(7, 1), "86"),
    (Version(7, 4), "87"),
    (Version(7, 8), "89 90"),
    (Version(8, 0), "90a"),
    (Version(8, 6), "100 100a 101 101a"),
    (Version(8, 7), "120 120a"),
    (Version(8, 8), "100f 101f 103 103a 103f 120f 121 121a 121f"),
    (Version(9, 0), "88 110 110a 110f"),
    (Version(9, 4), "107 107a 107f"),
];

/// `None` if there is no such target.
pub(crate) fn first_version(target: &str) -> Option<Version> {
    let name = target.strip_prefix("sm_")?;
    TARGETS.iter().find(|row| row.1.split(' ').any(|it| it == name)).map(|row| row.0)
}

impl Needs {
    pub fn read(text: &'static str) -> Needs {
        let mut needs = Needs::default();
        for word in text.split_whitespace() {
            match Version::named(word) {
                Some(version) => needs.version = version,
                None if word == "legacy" => needs.is_legacy = true,
                None => {
                    let mut names =
                        word.split('|').map(|it| Architecture::named(it).expect("a target"));
                    needs.targets = needs.targets.map(|_| names.next());
                    assert!(names.next().is_none(), "`{word}` is too long");
                }
            }
        }
        needs
    }

    fn targets(self) -> impl Iterator<Item = Architecture> {
        self.targets.into_iter().flatten()
    }

    fn lacks_target(self, target: Architecture) -> bool {
        self.targets[0].is_some() && !self.targets().any(|it| it.runs_on(target))
    }
}

impl Platform {
    pub fn has(self, all: &[Needs]) -> bool {
        let is_modern = self.target.number >= 70 && self.version >= Version(6, 4);
        all.iter().all(|it| {
            !it.lacks_target(self.target)
                && it.version <= self.version
                && !(it.is_legacy && is_modern)
        })
    }

    /// Why it lacks `what`: the most that any of `all` asks for.
    pub fn lack(self, what: &str, all: &[Needs]) -> String {
        let Platform { target, version } = self;
        let lacked = all.iter().filter(|it| it.lacks_target(target));
        if let Some(needs) =
            lacked.max_by_key(|it| it.targets().next().map(|it| (it.number, it.suffix)))
        {
            let names = either(needs.targets().map(|it| match it.suffix {
                Suffix::Plain => format!("`{it}` or later"),
                _ => format!("`{it}`"),
            }));
            let family = needs.targets().find(|it| it.suffix == Suffix::Family);
            let included = family.map_or_else(String::new, |it| {
                format!(", or a target that includes that, such as `sm_{}a`", it.number)
            });
            let generation = needs.targets().find_map(Architecture::generation);
            let generation = generation.map_or_else(String::new, |it| format!(" ({it})"));
            return format!(
                "`{what}` is not supported on `.target {target}`: it needs {names}{included}{generation}"
            );
        }
        match all.iter().map(|it| it.version).max().filter(|&first| first > version) {
            Some(first) => format!(
                "`{what}` is not supported in `.version {version}`: it needs {first} or later"
            ),
            None => format!("`{what}` is not supported on `.target {target}`: it needs `.sync`"),
        }
    }
}
