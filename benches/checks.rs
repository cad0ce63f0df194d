//! Configs a second on one core over the verdict records, and the latency of `tilesim check`.

use std::fs;
use std::process::{Command, Stdio};

use divan::{Bencher, black_box, black_box_drop};
use tilesim::config::{Config, ConfigFile, Verdict};
use tilesim_conformance::operations_with_verdicts;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const ALL: &str = "all, shuffled";

fn main() {
    divan::main();
}

fn selections() -> impl Iterator<Item = &'static str> {
    operations_with_verdicts().chain([ALL])
}

fn text(selection: &str) -> Vec<u8> {
    let names = operations_with_verdicts().filter(|&name| selection == ALL || selection == name);
    let read = |name| fs::read(format!("{ROOT}/conformance/golden/verdicts/{name}.jsonl")).unwrap();
    names.flat_map(read).collect()
}

fn configs(text: &[u8]) -> Vec<Config> {
    ConfigFile::new(text, None).records(None).map(|record| record.unwrap().config).collect()
}

fn answer_each<T>(bencher: Bencher, selection: &str, answer: impl Fn(&Config) -> T) {
    let mut configs = configs(&text(selection));
    fastrand::Rng::with_seed(0).shuffle(&mut configs);
    let pass = || configs.iter().for_each(|config| black_box_drop(answer(black_box(config))));
    bencher.counter(configs.len()).bench_local(pass);
}

#[divan::bench(args = selections())]
fn check(bencher: Bencher, selection: &str) {
    answer_each(bencher, selection, Config::check);
}

#[divan::bench(args = selections())]
fn check_with_help(bencher: Bencher, selection: &str) {
    answer_each(bencher, selection, Verdict::of);
}

#[divan::bench]
fn read(bencher: Bencher) {
    let text = text(ALL);
    bencher.counter(configs(&text).len()).bench_local(|| configs(&text));
}

/// `TILESIM_COMMAND` names another build to time, such as the Python package's.
#[divan::bench]
fn command_from_start_to_exit(bencher: Bencher) {
    let own = env!("CARGO_BIN_EXE_tilesim").into();
    let mut command = Command::new(std::env::var_os("TILESIM_COMMAND").unwrap_or(own));
    command.args(["check", &format!("{ROOT}/examples/configs/wide_copy.toml")]);
    command.stdout(Stdio::null());
    bencher.bench_local(|| assert_eq!(command.status().unwrap().code(), Some(1)));
}
