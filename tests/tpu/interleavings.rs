//! Holds the verdicts of random programs to an exhaustive search. `PROGRAMS=N` draws more of them.

use tilesim_emulator::EXPLORING_SEEDS;

use crate::search::{Truth, truth};
use crate::{draw, launch};

#[test]
fn every_proof_is_confirmed_by_all_interleavings() {
    let programs = std::env::var("PROGRAMS").map_or(600, |count| count.parse().unwrap());
    let (mut deterministic, mut proved, mut racy, mut differing, mut exposed) = (0, 0, 0, 0, 0);
    for number in 0..programs {
        let sketch = draw::sketch(number);
        let (program, truth) = (launch::program(&sketch), truth(&sketch));
        let exploring = [0, 1, 2, 3 + number].map(|at| EXPLORING_SEEDS.start + at);
        let seeds = [0, 1 + number].into_iter().chain(exploring);
        let runs: Vec<_> = seeds.map(|seed| launch::run(&sketch, &program, seed)).collect();
        let has_proof = runs.iter().any(launch::Outcome::is_proved);
        let Truth::Deterministic(memory) = truth else {
            assert!(!has_proof, "program {number} is wrongly proved: {truth:?} in {sketch:?}");
            racy += u32::from(truth == Truth::Race);
            differing += u32::from(truth == Truth::Differs);
            exposed += u32::from(
                truth == Truth::Differs && runs.iter().any(|run| run.memory != runs[0].memory),
            );
            continue;
        };
        for run in &runs {
            assert!(run.report.verdict.is_some(), "program {number} does not end: {sketch:?}");
            if has_proof {
                assert_eq!(run.memory, memory, "program {number} is wrongly proved: {sketch:?}");
                assert_eq!(run.report.findings, [], "program {number} is proved: {sketch:?}");
            }
        }
        deterministic += 1;
        proved += u32::from(runs[0].is_proved());
    }
    println!(
        "{programs} programs: {racy} race, and {differing} differ without a race ({exposed} of them \
         within six seeds). {deterministic} are deterministic, and seed 0 proves {proved} ({:.1}%)",
        100.0 * f64::from(proved) / f64::from(deterministic)
    );
    assert!(u64::from(racy.min(deterministic)) > programs / 10, "the programs are too alike");
    assert!(proved > deterministic * 3 / 5, "too few are proved");
}
