//! The fuzzer's parts, with judges that are faulty on purpose.

use std::time::Duration;

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use tilesim_conformance::fuzz::{
    Drawer, End, Scope, Subject, Tally, Workers, case_random, judge, shrink, targets_of,
};
use tilesim_conformance::generate::ptx_mma::legal_ptx_mma;
use tilesim_ops::config::mma::Wgmma;
use tilesim_ops::config::{Config, Operation};

struct Judged(Drawer, fn(u64, &Config) -> End, u64);

impl Subject for Judged {
    fn draw(&mut self, position: u64) -> Config {
        self.2 = position;
        self.0.draw(&mut case_random(5, position))
    }

    fn judge(&mut self, config: &Config) -> End {
        self.1(self.2, config)
    }
}

fn campaign(
    ops: &[&'static str],
    cases: u64,
    seconds: u64,
    judge: fn(u64, &Config) -> End,
) -> Tally {
    let operations = ops.iter().map(|&op| (op, targets_of(op))).collect();
    let scope = Scope { operations, is_moderate: false };
    let subject = move || Box::new(Judged(Drawer::new(&scope), judge, 0)) as _;
    let mut workers = Workers::start(0..cases, 2, Duration::from_secs(seconds), subject).unwrap();
    let mut tally = Tally::default();
    while !workers.is_done() {
        if let Some((case, config, end)) = workers.poll().unwrap() {
            tally.add(case, config, end);
        }
    }
    tally
}

#[test]
fn most_cases_are_legal_and_all_agree_with_their_references() {
    let tally = campaign(Operation::NAMES, 2000, 600, |_, config| judge(config));
    assert_eq!(tally.failures, []);
    assert!(tally.passed > 1200 && tally.refused.len() > 40, "{tally:?}");
    assert_eq!(tally.features.len(), Operation::NAMES.len());
}

#[test]
fn the_forms_that_jax_lacks_agree_with_their_references() {
    let (mut runner, mut tally) = (TestRunner::deterministic(), Tally::default());
    for case in 0..120 {
        let mma = legal_ptx_mma().new_tree(&mut runner).unwrap().current();
        let target = if mma.ptx.as_ref().unwrap().k96 { "b300" } else { "b200" };
        let config = Config { id: None, target: target.parse().unwrap(), operation: mma.into() };
        let end = judge(&config);
        assert_eq!(end, End::Passed, "{config:?}");
        tally.add(case, config, end);
    }
    for form in ["zero_column_mask", "k96", "lhs_shifts", "scale_input_d", "disabled_lanes"] {
        assert!(tally.features["tcgen05_mma"].contains_key(&format!("ptx.{form}")), "{form}");
    }
}

#[test]
fn a_panic_or_an_endless_case_costs_only_itself() {
    let tally = campaign(&["splat_store"], 50, 2, |case, _| match case {
        7 | 9 => panic!("case {case} is bad"),
        20 | 21 => loop {
            std::thread::park();
        },
        _ => End::Passed,
    });
    let groups: Vec<_> = tally.failures.iter().map(|it| (&*it.cause, it.count, it.case)).collect();
    assert_eq!(
        groups,
        [("splat_store: panic: case # is bad", 2, 7), ("splat_store: endless", 2, 20)]
    );
    assert_eq!(tally.passed, 46);
}

#[test]
fn shrinking_keeps_only_what_the_failure_needs() {
    let plain = Wgmma { rhs_transpose: true, ..Wgmma::new(256, 200, 512, "f16".parse().unwrap()) };
    let operation = Wgmma { lhs_transpose: true, ..plain }.into();
    let config = Config { id: None, target: "h100".parse().unwrap(), operation };
    let fails = |config: &Config| {
        config.check().is_ok() && matches!(&config.operation, Operation::Wgmma(op) if op.n > 20)
    };
    let Operation::Wgmma(op) = shrink(config, fails).operation else { unreachable!() };
    assert_eq!((op.m, op.n, op.lhs_transpose), (64, 24, false));
    assert!(op.k <= 64);
}

#[test]
fn configs_with_idle_or_rounded_fields_agree_with_their_references() {
    for line in include_str!("fuzz_cases.jsonl").lines() {
        assert_eq!(judge(&serde_json::from_str(line).unwrap()), End::Passed, "{line}");
    }
}
