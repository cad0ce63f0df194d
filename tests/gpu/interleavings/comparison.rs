//! Compares the checker with the axioms. `PROGRAMS=200000 cargo test --test gpu axioms` draws more.

use tilesim::{Buffers, Error, Kernel, Kind, Options, Report};

use super::generator;
use super::program::{Program, Semantics, Step};
use super::ptx::{Layout, Module, WORDS};
use super::search::{Verdict, verdict};

const SEEDS_PER_PROGRAM: u64 = 2;
/// How many of the shortest disagreements are printed.
const SHOWN: usize = 3;

/// What the checker says, if the verdict does not allow it.
fn disagreement(module: &Module, verdict: Verdict, number: u64) -> Option<String> {
    let kernel = match Kernel::lower(module.launch()) {
        Ok(kernel) => kernel,
        Err(error) => return Some(error.to_string()),
    };
    (number..number + SEEDS_PER_PROGRAM).find_map(|seed| {
        let ([mut words, mut loaded], mut report) = ([[0; 4 * WORDS]; 2], Report::default());
        let buffers = Buffers { inputs: vec![], outputs: vec![&mut words, &mut loaded] };
        let mut options = Options::default();
        (options.strict, options.seed) = (true, seed);
        let said = match kernel.run(buffers, &options, &mut report) {
            Ok(()) if verdict == Verdict::AlwaysRaces => "no error".to_owned(),
            Ok(()) => report.findings.first()?.to_string(),
            Err(Error::Finding(finding)) => match finding.kind {
                Kind::Race | Kind::MissingFence if verdict != Verdict::NeverRaces => return None,
                Kind::Deadlock if verdict == Verdict::MayHang => return None,
                _ => finding.to_string(),
            },
            Err(error) => error.to_string(),
        };
        Some(format!("under seed {seed}, {said}"))
    })
}

/// A limit that `docs/findings/race.md` states: the checker orders two `fence.sc`s only where the
/// accesses of their own threads force it, and so reports what needs a third thread's to be ordered.
fn may_need_a_third_threads_order(program: &Program) -> bool {
    let weakened = program.steps.iter().map(|step| match step.semantics {
        Semantics::Sc(scope) => Step { semantics: Semantics::AcqRel(scope), ..step.clone() },
        _ => step.clone(),
    });
    let weakened = Program { places: program.places.clone(), steps: weakened.collect() };
    program.places.len() > 2 && verdict(&weakened) != Verdict::NeverRaces
}

#[test]
fn the_checker_agrees_with_the_axioms() {
    let programs = std::env::var("PROGRAMS").map_or(3000, |count| count.parse().unwrap());
    let (mut counts, mut failures, mut beyond) = ([0; 4], Vec::new(), 0);
    for number in 0..programs {
        let program = generator::program(number);
        let layout = if number % 2 == 0 { Layout::InOrder } else { Layout::Branches };
        let (verdict, module) = (verdict(&program), Module { program: &program, layout });
        counts[verdict as usize] += 1;
        if let Some(said) = disagreement(&module, verdict, number) {
            if verdict == Verdict::NeverRaces && may_need_a_third_threads_order(&program) {
                beyond += 1;
                continue;
            }
            let headline = format!("program {number} {verdict:?}, but {said}");
            println!("{}", headline.lines().next().unwrap());
            failures.push(format!("{headline}\n{program}\n{}", module.text()));
        }
    }
    let [never, always, either, may_hang] = counts;
    println!("{never} never race, {always} always race, {either} may race, {may_hang} may hang");
    println!("{beyond} false alarms for want of the order of `fence.sc`");
    failures.sort_by_key(String::len);
    let (count, shortest) = (failures.len(), failures[..failures.len().min(SHOWN)].join("\n"));
    assert!(failures.is_empty(), "{count} disagreements, such as\n{shortest}");
    assert!(beyond <= programs / 2000, "too many false alarms");
    assert!(never.min(always) > programs / 4, "too few of one verdict");
    assert!(either + may_hang < programs / 8, "too many programs test nothing");
}
