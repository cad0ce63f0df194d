//! Compares verdicts with the search. `PROGRAMS=20000 cargo test --test gpu verdicts` draws more.

use std::collections::BTreeMap;

use tilesim::{Buffers, Error, Kernel, Kind, Options, Report};
use tilesim_emulator::EXPLORING_SEEDS;

use super::generator;
use super::program::{INPUT, Program, STRIDE, THREADS};
use super::ptx::{BYTES, Layout, Module};
use super::search::{Bytes, Flaw, fingerprint, search};

/// How many of the shortest wrong verdicts are printed, and how many of the commonest reasons.
const SHOWN: usize = 3;
const REASONS_SHOWN: usize = 15;

#[derive(Debug)]
enum Run {
    Proved(Bytes),
    /// With its first reason, less the line numbers.
    Unproved(String),
    Faulty(Kind),
}

fn run(kernel: &Kernel, seed: u64, resident: u32) -> Run {
    let ([mut words, mut kept], mut report) = ([[0; BYTES]; 2], Report::default());
    words[..4].copy_from_slice(&INPUT.to_le_bytes());
    let mut options = Options::default();
    (options.strict, options.seed) = (true, seed);
    options.resident_clusters = resident.try_into().ok();
    options.step_limit = 100_000.try_into().ok();
    let buffers = Buffers { inputs: vec![], outputs: vec![&mut words, &mut kept] };
    match kernel.run(buffers, &options, &mut report) {
        Ok(()) => {}
        Err(Error::Finding(finding)) => return Run::Faulty(finding.kind),
        Err(error) => panic!("{error}"),
    }
    if let Some(finding) = report.findings.first() {
        return Run::Faulty(finding.kind);
    }
    let verdict = report.verdict.expect("the run has ended");
    if !verdict.deterministic {
        let reason = &verdict.reasons[0];
        return Run::Unproved(reason.message.replace(|it: char| it.is_ascii_digit(), ""));
    }
    let word = |bytes: &[u8], at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());
    let slots =
        (0..BYTES / 4).map(|at| fingerprint(at / THREADS, at % THREADS, word(&kept, 4 * at)));
    Run::Proved(Bytes {
        words: std::array::from_fn(|at| word(&words, at * STRIDE as usize)),
        kept: slots.fold(0, u64::wrapping_add),
    })
}

#[derive(Default)]
pub struct Tally {
    flaws: BTreeMap<Flaw, usize>,
    deterministic: usize,
    pub proved: usize,
    /// Why the other deterministic ones are not.
    reasons: BTreeMap<String, usize>,
    wrong: Vec<String>,
}

impl Tally {
    /// Returns the truth. Runs with seed 0, with `seed` and with an exploring one.
    pub fn judge(
        &mut self,
        program: &Program,
        layout: Layout,
        resident: u32,
        seed: u64,
    ) -> Result<Bytes, Flaw> {
        let (module, truth) = (Module { program, layout }, search(program, resident));
        let kernel = Kernel::lower(module.launch())
            .unwrap_or_else(|error| panic!("{error}\n{}", module.text()));
        let seeds = [0, seed, EXPLORING_SEEDS.start + seed % 16];
        let runs = seeds.map(|seed| run(&kernel, seed, resident));
        // The search allows some misuse that the checker reports, but a proof excludes that too.
        let is_faulty = runs.iter().any(|run| matches!(run, Run::Faulty(_)));
        if runs
            .iter()
            .any(|run| matches!(*run, Run::Proved(bytes) if is_faulty || Ok(bytes) != truth))
        {
            println!("wrong with {resident} resident, {layout:?}, {:?}:\n{program}", truth.err());
            self.wrong.push(format!(
                "with {resident} resident, seeds {seeds:?} give {runs:?}\nand the search {truth:?} for\n{program}\n{}",
                module.text()
            ));
        }
        let reason = runs.into_iter().find_map(|run| match run {
            Run::Proved(_) => None,
            Run::Unproved(reason) => Some(reason),
            Run::Faulty(kind) => Some(format!("a `{kind}` finding")),
        });
        match (truth, reason) {
            (Err(flaw), _) => *self.flaws.entry(flaw).or_default() += 1,
            (Ok(_), Some(reason)) => *self.reasons.entry(reason).or_default() += 1,
            (Ok(_), None) => self.proved += 1,
        }
        self.deterministic += usize::from(truth.is_ok());
        truth
    }

    fn print(&self, title: &str) {
        let Tally { flaws, deterministic, proved, .. } = self;
        let share = 100.0 * *proved as f64 / *deterministic as f64;
        println!(
            "{title}: {proved} of {deterministic} deterministic programs are proved ({share:.1}%)"
        );
        let mut reasons =
            Vec::from_iter(self.reasons.iter().map(|(reason, count)| (count, reason)));
        reasons.sort();
        for (count, reason) in reasons.iter().rev().take(REASONS_SHOWN) {
            println!("{count:8} {reason}");
        }
        println!("  The others have {flaws:?}, and {} verdicts are wrong", self.wrong.len());
    }

    pub fn assert_none_wrong(&mut self) {
        self.wrong.sort_by_key(String::len);
        let (count, shortest) =
            (self.wrong.len(), self.wrong[..self.wrong.len().min(SHOWN)].join("\n"));
        assert!(count == 0, "{count} wrong verdicts, such as\n{shortest}");
    }
}

#[test]
fn every_interleaving_confirms_a_verdict_of_deterministic() {
    let programs = std::env::var("PROGRAMS").map_or(500, |count| count.parse().unwrap());
    let (mut all, mut fewer) = (Tally::default(), Tally::default());
    for number in 0..programs as u64 {
        let program = generator::program(number);
        let layout = if number % 3 == 0 { Layout::Branches } else { Layout::InOrder };
        let clusters = program.extent(|it| it.cluster);
        _ = all.judge(&program, layout, clusters, number + 1);
        if clusters > 1 {
            _ = fewer.judge(&program, layout, 1 + number as u32 % (clusters - 1), number + 1);
        }
    }
    all.print("All clusters resident");
    fewer.print("Fewer resident");
    all.wrong.append(&mut fewer.wrong);
    all.assert_none_wrong();
    assert!(all.deterministic > programs / 3, "too few programs are deterministic");
    assert!(all.proved > all.deterministic * 2 / 5, "too few are proved");
    assert!(
        all.flaws.len() == 4 && all.flaws.values().all(|&count| count > programs / 100),
        "too few have one flaw"
    );
}
