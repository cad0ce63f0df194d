//! Finds the forms that an opcode fits, or says what is wrong with its modifiers.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use rustc_hash::FxHashMap;

use super::either;
use super::needs::Needs;
use super::pattern::{Bindings, Pattern, signatures};
use super::table::{Demand, Form, Rule, Slot, TABLE};
use super::types::Type;

/// One list of operands that an opcode takes.
pub(super) struct Signature {
    pub operands: Vec<Pattern>,
    /// Whether any others may follow.
    pub is_open: bool,
    pub needs: Vec<Needs>,
}

/// Some signatures, or why there are none.
pub(super) type Resolved = Arc<Result<Vec<Signature>, String>>;

/// More than programs use. Modifiers in all their orders could fill any amount.
pub(super) const MAX_OPCODES: usize = 1 << 15;
/// No instruction has so many.
const MAX_MODIFIERS: usize = 40;

/// All modules share the answers.
pub(super) fn resolve(opcode: &str) -> Resolved {
    static KNOWN: LazyLock<Mutex<FxHashMap<String, Resolved>>> = LazyLock::new(Mutex::default);
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(resolved) = known.get(opcode) {
        return resolved.clone();
    }
    if known.len() == MAX_OPCODES {
        known.clear();
    }
    known.entry(opcode.to_owned()).or_insert(Arc::new(look_up(opcode))).clone()
}

fn look_up(opcode: &str) -> Result<Vec<Signature>, String> {
    let (name, forms) = TABLE.find(opcode).ok_or_else(|| no_such_name(opcode))?;
    let written: Vec<&str> = opcode[name.len()..].split('.').skip(1).take(MAX_MODIFIERS).collect();
    if written.len() == MAX_MODIFIERS {
        return Err(format!("`{name}` has too many modifiers"));
    }
    let holds = |rule: &&Rule| rule.condition.iter().all(|slot| slot.find(&written).is_some());
    let rules: Vec<_> = TABLE.rules_of(name).filter(holds).collect();
    let mut modifiers = Vec::new();
    for &word in &written {
        let may_repeat =
            |rule: &&Rule| matches!(&rule.demand, Demand::Repeated(slot) if slot.takes(word));
        if !(modifiers.contains(&word) && rules.iter().any(may_repeat)) {
            modifiers.push(word);
        }
    }
    let is_ignored = |word| {
        rules.iter().any(|it| matches!(&it.demand, Demand::Ignored(slot) if slot.takes(word)))
    };
    let words = modifiers.iter().map(|&text| Word {
        text,
        class: ordered_class(text),
        is_ignored: is_ignored(text),
    });
    let words: Vec<_> = words.collect();
    let fits: Vec<_> = forms.iter().map(|form| Fit::of(form, &words)).collect();
    if !fits.iter().any(Fit::is_whole) {
        return Err(format!("`{opcode}`: {}", misfit(name, fits, &modifiers)));
    }
    let mut needs = Vec::new();
    for rule in rules {
        let broken = match &rule.demand {
            Demand::Platform(more) => {
                needs.push(*more);
                None
            }
            Demand::With(slot) => {
                slot.find(&written).is_none().then(|| format!("needs {}", choices(&[slot])))
            }
            Demand::Without(slot) => slot.find(&written).map(|it| format!("excludes `.{it}`")),
            Demand::Ignored(_) | Demand::Repeated(_) => None,
        };
        if let Some(broken) = broken {
            let found: Vec<_> =
                rule.condition.iter().filter_map(|slot| slot.find(&written)).collect();
            return Err(format!("`{opcode}`: `.{}` {broken}", found.join(".")));
        }
    }
    let mut all = Vec::new();
    for Fit { form, placed, .. } in fits.into_iter().filter(Fit::is_whole) {
        let (needs, is_open) =
            ([&needs[..], &[form.needs]].concat(), form.operands.ends_with("..."));
        let lists =
            signatures(form.operands.trim_end_matches(['.', ',', ' ']), &Bindings::of(&placed));
        all.extend(lists.into_iter().map(|operands| Signature {
            operands,
            is_open,
            needs: needs.clone(),
        }));
    }
    Ok(all)
}

pub(super) fn is_space(modifier: &str) -> bool {
    matches!(modifier.split("::").next(), Some("global" | "shared" | "local" | "const" | "param"))
}

/// Modifiers of one such class mean different things in different places.
fn ordered_class(modifier: &str) -> Option<usize> {
    let is_type = Type::named(modifier).is_some();
    [is_type, is_space(modifier), matches!(modifier, "row" | "col")].iter().position(|&it| it)
}

struct Word<'m> {
    text: &'m str,
    class: Option<usize>,
    is_ignored: bool,
}

/// How far some modifiers are from a form.
struct Fit<'m> {
    form: &'static Form,
    placed: Vec<&'m str>,
    extra: Vec<&'m str>,
    missing: Vec<&'static Slot>,
}

impl<'m> Fit<'m> {
    fn of(form: &'static Form, words: &[Word<'m>]) -> Fit<'m> {
        let (mut filled, mut starts) = (0u32, [0; 3]);
        let (mut placed, mut extra) = (Vec::new(), Vec::new());
        for &Word { text, class, is_ignored } in words {
            let mut places = class.map_or(0, |class| starts[class])..form.slots.len();
            match places.find(|&at| filled >> at & 1 == 0 && form.slots[at].takes(text)) {
                Some(at) => {
                    filled |= 1 << at;
                    class.into_iter().for_each(|class| starts[class] = at + 1);
                    placed.push(text);
                }
                None if form.is_open || is_ignored => {}
                None => extra.push(text),
            }
        }
        let empty = form
            .slots
            .iter()
            .enumerate()
            .filter(|(at, it)| filled >> at & 1 == 0 && !it.is_optional);
        Fit { form, placed, extra, missing: empty.map(|it| it.1).collect() }
    }

    fn is_whole(&self) -> bool {
        self.extra.is_empty() && self.missing.is_empty()
    }

    /// The types that are wrong, and then all that is.
    fn distance(&self) -> (usize, usize) {
        let first_choices = self.missing.iter().map(|slot| slot.choices[0]);
        let wrong = self.extra.iter().copied().chain(first_choices);
        (
            wrong.filter(|it| Type::named(it).is_some()).count(),
            self.extra.len() + self.missing.len(),
        )
    }
}

fn no_such_name(opcode: &str) -> String {
    let mut end = 0;
    let mut next = Vec::new();
    // Goes as far as some name does.
    for part in opcode.split('.') {
        end += part.len() + usize::from(end > 0);
        let rests = TABLE.forms.keys().filter_map(|name| name.strip_prefix(&opcode[..end]));
        let after: Vec<_> =
            rests.filter_map(|it| it.strip_prefix('.')?.split('.').next()).collect();
        if after.is_empty() {
            end = (end - part.len()).saturating_sub(1);
            break;
        }
        next = after;
    }
    if next.is_empty() {
        return format!(
            "PTX has no instruction `{}`",
            opcode.split('.').next().unwrap_or_default()
        );
    }
    next.sort_unstable();
    next.dedup();
    let next = either(next.iter().map(|it| format!("`.{it}`")));
    format!("`{opcode}`: `{}` must be followed by {next}", &opcode[..end])
}

/// Compares the modifiers with the forms that are nearest to them.
fn misfit(name: &str, mut fits: Vec<Fit>, modifiers: &[&str]) -> String {
    let slots = || TABLE.forms[name].iter().flat_map(|form| &form.slots);
    fits.retain(|it| !it.form.is_open);
    let is_extra = |it: &&&str| fits.first().is_some_and(|fit| fit.extra.contains(it));
    let mut unknown =
        modifiers.iter().filter(is_extra).filter(|it| !slots().any(|slot| slot.takes(it)));
    let is_in_a_name = |it: &&&str| TABLE.forms.contains_key(&*format!("{name}.{it}"));
    if let Some(misplaced) = unknown.clone().find(is_in_a_name) {
        return format!("`.{misplaced}` must come right after `{name}`");
    }
    if let Some(unknown) = unknown.next() {
        return format!("`{name}` takes no `.{unknown}`");
    }
    let types: Vec<_> = modifiers.iter().copied().filter(|it| Type::named(it).is_some()).collect();
    fits.sort_by_cached_key(Fit::distance);
    let Some(nearest) = fits.first() else { return "it lacks a modifier".into() };
    let subject = match (nearest.distance().0, &types[..]) {
        (0, []) => "it".to_owned(),
        (0, _) => format!("with `.{}` it", types.join(".")),
        (_, []) => return "it needs a type".into(),
        _ => return format!("`{name}` has no form for `.{}`", types.join(".")),
    };
    let is_repeated = |it: &&&str| modifiers.iter().filter(|other| other == it).count() > 1;
    if let Some(repeated) = nearest.extra.first().filter(is_repeated) {
        return format!("`.{repeated}` is there twice");
    }
    let extra = nearest.extra.first().map(|extra| {
        let rival = |it: &&&str| {
            let excludes = |slot: &Slot| slot.takes(it) && slot.takes(extra);
            !nearest.extra.contains(it) && slots().any(excludes)
        };
        match modifiers.iter().find(rival) {
            Some(rival) => format!("cannot have both `.{rival}` and `.{extra}`"),
            None => format!("takes no `.{extra}`"),
        }
    });
    let as_near = fits
        .iter()
        .take_while(|it| it.distance() == nearest.distance())
        .filter(|it| it.extra == nearest.extra);
    let missing: Vec<_> = as_near.filter_map(|it| it.missing.first().copied()).collect();
    let missing = (!missing.is_empty()).then(|| format!("needs {}", choices(&missing)));
    format!("{subject} {}", extra.into_iter().chain(missing).collect::<Vec<_>>().join(", and "))
}

fn choices(slots: &[&Slot]) -> String {
    let mut all = Vec::new();
    for choice in slots.iter().flat_map(|slot| &slot.choices) {
        if !all.contains(&choice) {
            all.push(choice);
        }
    }
    either(all.iter().map(|it| format!("`.{it}`")))
}
