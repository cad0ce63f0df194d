//! Checks per second on one core over the verdict records, and the latency of `tilesim check`.
//!
//! `cargo bench --bench checks [-- COMMAND...]` also times each COMMAND, such as `.venv/bin/tilesim`.

use std::error::Error;
use std::hint::black_box;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use tilesim::config::{Config, ConfigFile, Operation, Verdict};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const ROUNDS: usize = 21;

fn median(mut work: impl FnMut()) -> Duration {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed()
    };
    let mut times: Vec<_> = (0..ROUNDS).map(time).collect();
    times.sort();
    times[ROUNDS / 2]
}

fn per_second<T>(configs: &[Config], passes: usize, answer: impl Fn(&Config) -> T) -> f64 {
    let pass = || configs.iter().for_each(|config| drop(black_box(answer(black_box(config)))));
    (configs.len() * passes) as f64 / median(|| (0..passes).for_each(|_| pass())).as_secs_f64()
}

fn report(name: &str, configs: &[Config]) {
    let (checks, verdicts) =
        (per_second(configs, 20, Config::check), per_second(configs, 1, Verdict::of));
    println!("{name:<14}{:>8}{checks:>14.0}{verdicts:>14.0}", configs.len());
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("{:<14}{:>8}{:>14}{:>14}", "op", "records", "checks/s", "with help/s");
    let mut all = Vec::new();
    for name in Operation::NAMES {
        let bytes = fs::read(format!("{ROOT}/conformance/golden/verdicts/{name}.jsonl"))?;
        let file = ConfigFile::new(&bytes, None);
        let configs = file.records(None).map(|record| Ok(record?.config));
        let configs = configs.collect::<Result<Vec<_>, Box<dyn Error>>>()?;
        report(name, &configs);
        all.extend(configs);
    }
    fastrand::Rng::with_seed(0).shuffle(&mut all);
    report("all, shuffled", &all);

    let config = Path::new(ROOT).join("examples/configs/wide_copy.toml");
    let others = env::args().skip(1).filter(|argument| !argument.starts_with('-'));
    for program in [env!("CARGO_BIN_EXE_tilesim").to_owned()].into_iter().chain(others) {
        let mut command = Command::new(&program);
        command.arg("check").arg(&config).stdout(Stdio::null());
        let time = median(|| assert_eq!(command.status().expect("it starts").code(), Some(1)));
        println!("{:.1} ms from start to exit: {program} check", time.as_secs_f64() * 1e3);
    }
    Ok(())
}
