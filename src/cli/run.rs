//! `tilesim run`.

use std::path::PathBuf;

use tilesim_isa::decode_text;

use super::answer::{Answer, answer};
use super::inputs::{Inputs, name_and_path};
use super::source::Source;
use super::{Out, Status, Stop, arrays, choice, operations, outputs, ptx, replay};
use crate::Target;
use tilesim_runtime::inspect::{Capture, MAGIC};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  tilesim run matmul.toml --output out.npz
  tilesim run softmax.json --target h100 --output out.npz
  tilesim run bug.tilesim --show acc --page report.html")]
pub struct Arguments {
    /// One config in JSON or TOML, a PTX launch in JSON, or a capture; `-` is standard input
    file: PathBuf,
    /// Run the config with this `id`, if the file has several
    #[arg(long)]
    id: Option<String>,
    /// The chip to emulate, such as h100, b200 or tpu-v5e; a PTX launch needs it [default: the file's own]
    #[arg(long)]
    target: Option<Target>,
    /// The seed for a config's random inputs, or for a launch's schedule [default: 0, or the capture's]
    #[arg(long)]
    seed: Option<u64>,
    /// Read inputs from a .npy, .npz or safetensors file; may be repeated for a config
    /// [default: random values for a config, and NAME.npz for the PTX launch NAME.json]
    #[arg(long = "input", short, value_name = "[NAME=]FILE")]
    inputs: Vec<PathBuf>,
    /// Write the inputs and the results to this file
    #[arg(long, short, value_name = "OUT.npz")]
    output: Option<PathBuf>,
    /// The PTX module of a PTX launch [default: NAME.ptx, beside NAME.json]
    #[arg(long, value_name = "FILE")]
    ptx: Option<PathBuf>,
    /// Print the results and findings as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    launch: replay::Arguments,
}

pub fn run(arguments: &Arguments, out: &mut Out) -> Result<Status, Stop> {
    let lists = ["inputs", "results", "findings", "memory", "notes", "wrote"];
    answer(out, arguments.json, &lists, |answer| run_file(arguments, answer))
}

fn run_file(arguments: &Arguments, answer: &mut Answer) -> Result<Status, Stop> {
    let source = Source(&arguments.file);
    let bytes = source.runnable().map_err(Stop::bad_input)?;
    let is_capture = bytes.starts_with(MAGIC);
    let text = if is_capture { String::new() } else { decode_text(&bytes) };
    let Arguments { file, id, inputs, ptx, .. } = arguments;
    if !is_capture && ptx.is_none() && !ptx::is_launch(file, &text) {
        drop(text);
        return run_config(arguments, &bytes, answer);
    }
    if id.is_some() || inputs.len() > 1 || (is_capture && (ptx.is_some() || !inputs.is_empty())) {
        return Err(Stop::bad_input(
            "--id and --input are for configs; a capture has its own inputs and module, \
             and a PTX launch takes one file of buffers",
        ));
    }
    let mut files = vec![file.clone()];
    let (mut capture, forms) = if is_capture {
        let capture = Capture::read(&bytes).map_err(|cause| format!("{source}: {cause}"));
        (capture.map_err(Stop::bad_input)?, replay::Forms::new())
    } else {
        let (module, buffers) = (ptx.as_deref(), inputs.first().map(PathBuf::as_path));
        ptx::read(source, &text, module, buffers, arguments.target, &mut files)?
    };
    drop(bytes);
    if let Some(target) = arguments.target.filter(|&target| target != capture.launch.target) {
        let own = capture.launch.target;
        return Err(Stop::bad_input(format!(
            "{source}: this launch was captured on {own} and cannot run on {target}; leave out --target"
        )));
    }
    prepare_outputs(arguments, &files, answer)?;
    capture.settings.seed = arguments.seed.unwrap_or(capture.settings.seed);
    replay::replay(capture, &arguments.launch, arguments.output.as_deref(), &forms, answer)
}

fn prepare_outputs(
    arguments: &Arguments,
    inputs: &[PathBuf],
    answer: &mut Answer,
) -> Result<(), Stop> {
    let Arguments { output, launch: replay::Arguments { timeline, page, .. }, .. } = arguments;
    let named = [("--output", output), ("--timeline", timeline), ("--page", page)];
    outputs::prepare(&named, inputs, answer)
}

fn run_config(arguments: &Arguments, bytes: &[u8], answer: &mut Answer) -> Result<Status, Stop> {
    let source = Source(&arguments.file);
    let file = source.configs_in(bytes);
    let config = &choice::legal_config(source, &file, arguments.id.as_deref(), arguments.target)?;
    if arguments.launch != replay::Arguments::default() {
        return Err(Stop::bad_input(format!(
            "{source} is a config, so the \"Options for a launch\" of `tilesim run --help` do not apply; to see its layout, use `tilesim explain`"
        )));
    }
    let files = arguments.inputs.iter().map(|argument| name_and_path(argument).1.to_owned());
    prepare_outputs(arguments, &Vec::from_iter(files.chain([arguments.file.clone()])), answer)?;
    let mut inputs = Inputs::open(&arguments.inputs, arguments.seed.unwrap_or_default())?;
    let results = operations::run(config, &mut inputs)?;

    answer.heading(config.operation.name(), config.target)?;
    let mut all = Vec::new();
    for (name, tensor, origin) in inputs.into_used() {
        answer.array("inputs", &name, &format!("input  {name} ({origin})"), &tensor)?;
        all.push((name, tensor));
    }
    for (name, tensor) in results.arrays {
        answer.array("results", &name, &format!("result {name}"), &tensor)?;
        all.push((name, tensor));
    }
    results.notes.into_iter().try_for_each(|note| answer.note(note))?;
    if let Some(path) = &arguments.output {
        arrays::write_npz(path, &all).map_err(|cause| Stop::cannot_write(path, cause))?;
        answer.wrote(path)?;
    }
    Ok(Status::Well)
}
