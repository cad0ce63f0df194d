//! Lowers and runs a launch: its JSON on the first line, and its MLIR or PTX after that.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use tilesim::{Buffers, Checks, Error, Kernel, Launch, Options, Report};
use tilesim_fuzz::{arrays, impatiently, mutate_text};

fuzz_target!(|data: &[u8]| {
    run(&String::from_utf8_lossy(data));
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_text(data, size, max_size, seed)
});

fn run(text: &str) -> Option<()> {
    let (record, module) = text.split_once('\n')?;
    let mut launch: Launch = serde_json::from_str(record).ok()?;
    launch.module = module.to_owned();
    let kernel = Kernel::lower(launch).ok()?;

    let (mut options, mut report) = (Options::default(), Report::default());
    options.seed = text.len() as u64;
    options.checks = if text.len().is_multiple_of(4) { Checks::Off } else { Checks::Warn };
    options.strict = text.len().is_multiple_of(5);
    let [inputs, mut outputs] = arrays(kernel.launch(), options.seed)?;
    let buffers = Buffers {
        inputs: inputs.iter().map(Vec::as_slice).collect(),
        outputs: outputs.iter_mut().map(Vec::as_mut_slice).collect(),
    };
    match impatiently(&options.interrupt, || kernel.run(buffers, &options, &mut report)) {
        Err(Error::Finding(finding)) => drop(tilesim::render(&finding, None)),
        _ => {}
    }
    Some(())
}
