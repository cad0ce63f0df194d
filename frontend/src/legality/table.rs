//! Reads the files of `forms/`, whose README gives their syntax.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::needs::Needs;

/// A file may use the `$` names of those before it.
const FILES: [&str; 9] = [
    include_str!("forms/arithmetic.txt"),
    include_str!("forms/conversion.txt"),
    include_str!("forms/memory.txt"),
    include_str!("forms/copies.txt"),
    include_str!("forms/synchronization.txt"),
    include_str!("forms/matrices.txt"),
    include_str!("forms/tcgen05.txt"),
    include_str!("forms/video.txt"),
    include_str!("forms/other.txt"),
];

static TEXT: LazyLock<String> = LazyLock::new(|| expand(&FILES));
pub(super) static TABLE: LazyLock<Table> = LazyLock::new(|| Table::read(&TEXT));

#[derive(Default)]
pub(super) struct Table {
    pub forms: FxHashMap<&'static str, Vec<Form>>,
    /// By a name, by the start of some names and `.*`, or by `*`.
    rules: FxHashMap<&'static str, Vec<Rule>>,
}

#[derive(Clone)]
pub(super) struct Form {
    pub slots: Vec<Slot>,
    /// Whether it takes any other modifiers too.
    pub is_open: bool,
    pub operands: &'static str,
    pub needs: Needs,
}

/// A place for one modifier.
#[derive(Clone)]
pub(super) struct Slot {
    /// Without the dot.
    pub choices: Vec<&'static str>,
    has_range: bool,
    pub is_optional: bool,
}

#[derive(Clone)]
pub(super) struct Rule {
    /// It holds for an opcode that has a modifier of each.
    pub condition: Vec<Slot>,
    pub demand: Demand,
}

#[derive(Clone)]
pub(super) enum Demand {
    /// Any number of these may be added to a form.
    Ignored(Slot),
    /// Each may stand more than once.
    Repeated(Slot),
    With(Slot),
    Without(Slot),
    Platform(Needs),
}

impl Table {
    fn read(text: &'static str) -> Table {
        let (mut table, mut names) = (Table::default(), "");
        for line in text.lines() {
            let Some(row) = line.strip_prefix("  ") else {
                names = line.trim_end_matches(':');
                continue;
            };
            if !row.contains(';') {
                let rule = Rule::read(row);
                for name in names.split(", ") {
                    table.rules.entry(name).or_default().push(rule.clone());
                }
            } else {
                let form = Form::read(row);
                for name in names.split(", ") {
                    table.forms.entry(name).or_default().push(form.clone());
                }
            }
        }
        table
    }

    pub fn rules_of(&self, name: &str) -> impl Iterator<Item = &Rule> {
        let ends = name.match_indices('.').map(|dot| dot.0).chain([name.len()]);
        let headings =
            ends.map(|end| format!("{}.*", &name[..end])).chain([name.into(), "*".into()]);
        headings.filter_map(|heading| self.rules.get(&*heading)).flatten()
    }

    /// The longest name that `opcode` starts with, and its forms.
    pub fn find(&self, opcode: &str) -> Option<(&'static str, &[Form])> {
        const MOST_PARTS: usize = 6;
        let ends = opcode.match_indices('.').map(|dot| dot.0).chain([opcode.len()]);
        let found =
            ends.take(MOST_PARTS).filter_map(|end| self.forms.get_key_value(&opcode[..end]));
        found.last().map(|(name, forms)| (*name, &forms[..]))
    }
}

impl Form {
    fn read(row: &'static str) -> Form {
        let mut columns = row.split(';').map(str::trim);
        let [modifiers, operands, needs] = [(); 3].map(|()| columns.next().unwrap_or_default());
        let slots = modifiers.split_whitespace().filter(|&it| it != "*").map(Slot::read).collect();
        Form { slots, is_open: modifiers.contains('*'), operands, needs: Needs::read(needs) }
    }
}

impl Rule {
    fn read(row: &'static str) -> Rule {
        let mut verbs = ["needs ", "never ", "ignores ", "repeats "].into_iter();
        let found = verbs.find_map(|verb| Some((verb, row.split_once(verb)?)));
        let (verb, (condition, rest)) = found.unwrap_or_else(|| panic!("`{row}` is no rule"));
        let demand = match verb {
            "needs " if rest.starts_with('.') => Demand::With(Slot::read(rest)),
            "needs " => Demand::Platform(Needs::read(rest)),
            "never " => Demand::Without(Slot::read(rest)),
            "ignores " => Demand::Ignored(Slot::read(rest)),
            _ => Demand::Repeated(Slot::read(rest)),
        };
        Rule { condition: condition.split_whitespace().skip(1).map(Slot::read).collect(), demand }
    }
}

impl Slot {
    pub fn read(text: &'static str) -> Slot {
        let choices = text.trim_matches(['{', '.', '}']).split('|').collect();
        Slot { choices, has_range: text.contains('<'), is_optional: text.starts_with('{') }
    }

    pub fn takes(&self, modifier: &str) -> bool {
        self.choices.contains(&modifier)
            || self.has_range && self.choices.iter().any(|choice| fits(choice, modifier))
    }

    pub fn find<'m>(&self, modifiers: &[&'m str]) -> Option<&'m str> {
        modifiers.iter().copied().find(|modifier| self.takes(modifier))
    }
}

/// A range in `pattern` takes as many digits as its last number has, or fewer.
pub(super) fn fits(pattern: &str, word: &str) -> bool {
    let Some((before, rest)) = pattern.split_once('<') else { return pattern == word };
    let (range, after) = rest.split_once('>').expect("a range is closed");
    let Some(word) = word.strip_prefix(before) else { return false };
    let range = Range::read(range);
    let digits = word.bytes().take(1 + range.last.ilog10() as usize).take_while(u8::is_ascii_digit);
    let (number, rest) = word.split_at(digits.count());
    number.parse().is_ok_and(|number| range.has(number)) && fits(after, rest)
}

#[derive(Clone, Copy)]
pub(super) struct Range {
    pub first: i64,
    pub last: i64,
    pub step: i64,
}

impl Range {
    /// `4`, `0..15` or `8..256/8`
    pub fn read(text: &str) -> Range {
        let (ends, step) = text.split_once('/').unwrap_or((text, "1"));
        let (first, last) = ends.split_once("..").unwrap_or((ends, ends));
        let [first, last, step] = [first, last, step].map(|it| it.parse().expect("a number"));
        Range { first, last, step }
    }

    pub fn has(self, number: i64) -> bool {
        (self.first..=self.last).contains(&number) && number % self.step == 0
    }
}

/// The rows alone, with each `$` name replaced.
fn expand(files: &[&str]) -> String {
    let (mut text, mut names) = (String::new(), FxHashMap::<&str, String>::default());
    let lines = files.iter().flat_map(|file| file.lines());
    for line in lines.filter(|line| !matches!(line.trim_start().bytes().next(), None | Some(b'#')))
    {
        let definition = line.strip_prefix('$').and_then(|it| it.split_once(" = "));
        let mut parts = definition.map_or(line, |it| it.1).split('$');
        let mut row = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let rest = part.trim_start_matches(|it: char| it.is_ascii_alphanumeric() || it == '_');
            row.extend([&names[&part[..part.len() - rest.len()]], rest]);
        }
        match definition {
            Some((name, _)) => _ = names.insert(name, row),
            None => text.extend([&row, "\n"]),
        }
    }
    text
}
