//! `tilesim explain`.

mod diagram;
mod schedule;
mod swizzle;
mod tmem;

use std::io::Write;
use std::path::PathBuf;

use self::diagram::Diagram;
use self::swizzle::{Lanes, Rows};
use super::answer::{Answer, answer};
use super::source::Source;
use super::{Out, Status, Stop, choice, outputs};
use crate::Target;
use crate::config::mma::{Swizzles, Wgmma};
use crate::config::tmem_ref::TmemLayout;
use crate::config::{Config, Operation};
use tilesim_runtime::files::replace::replace;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tilesim explain copy.toml --access 16x2x16 --svg copy.svg")]
pub struct Arguments {
    /// One config in JSON or TOML; `-` is standard input
    file: PathBuf,
    /// Explain the config with this `id`, if the file has several
    #[arg(long)]
    id: Option<String>,
    /// The chip to draw for, such as h100, b200 or tpu-v5e [default: the config's `target`]
    #[arg(long)]
    target: Option<Target>,
    /// Count the bank conflicts of a warp whose ROWS x COLUMNS lanes access BYTES each; may be
    /// repeated [default: a few common patterns]
    #[arg(long, value_name = "ROWSxCOLUMNSxBYTES")]
    access: Vec<Lanes>,
    /// Also write the drawing to this SVG file
    #[arg(long, value_name = "OUT.svg")]
    svg: Option<PathBuf>,
    /// Print the tables as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn explain(arguments: &Arguments, out: &mut Out) -> Result<Status, Stop> {
    answer(out, arguments.json, &["diagrams", "wrote"], |answer| explain_file(arguments, answer))
}

fn explain_file(arguments: &Arguments, answer: &mut Answer) -> Result<Status, Stop> {
    let source = Source(&arguments.file);
    let file = source.configs().map_err(Stop::bad_input)?;
    outputs::prepare(&[("--svg", &arguments.svg)], std::slice::from_ref(&arguments.file), answer)?;
    let config = choice::legal_config(source, &file, arguments.id.as_deref(), arguments.target)?;
    let diagrams = draw(&config, &arguments.access)?;
    answer.paint(|is_coloured| {
        let texts: Vec<_> = diagrams.iter().map(|diagram| diagram.text(is_coloured)).collect();
        texts.join("\n").trim_end().to_owned()
    })?;
    diagrams.iter().for_each(|diagram| answer.push("diagrams", diagram.to_json()));
    if let Some(path) = &arguments.svg {
        let written = replace(path, |mut file| file.write_all(diagram::svg(&diagrams).as_bytes()));
        written.map_err(|cause| Stop::cannot_write(path, cause))?;
        answer.wrote(path)?;
    }
    Ok(Status::Well)
}

fn draw(config: &Config, accesses: &[Lanes]) -> Result<Vec<Diagram>, Stop> {
    let target = config.target;
    let (mut shared, mut others) = (Vec::new(), Vec::new());
    match &config.operation {
        Operation::AsyncCopy(copy) => shared.push(Rows::of_copy(copy)),
        Operation::Wgmma(mma) => shared.extend(operands(mma, mma.swizzles(target).ok())),
        Operation::Tcgen05Mma(mma) if mma.ptx.is_some() => {
            let text = "error: only JAX's layouts are drawn, and this config has `ptx`";
            return Err(Stop::Report(Status::Unsupported, text.to_owned()));
        }
        Operation::Tcgen05Mma(mma) => {
            let (sides, Wgmma { m, n, acc_dtype, .. }) = (&mma.operands, &mma.operands);
            shared.extend(operands(sides, mma.swizzles(target).ok()));
            let layout = TmemLayout::infer(&[*m, *n], *acc_dtype, Some(false), mma.collective);
            others.extend(layout.map(|layout| tmem::draw("the accumulator", layout)));
        }
        Operation::TmemRef(reference) => {
            others.extend(reference.layout().map(|layout| tmem::draw("the reference", layout)));
            let other = reference.other_layout().ok().flatten();
            others.extend(other.map(|layout| tmem::draw("the other reference", layout)));
        }
        Operation::BlockSpec(spec) => others.push(schedule::of_block_spec(spec, target)?),
        Operation::TpuPipeline(pipeline) => others.push(schedule::of_pipeline(pipeline, target)?),
        Operation::TensorCopy(_) => {
            let text = "error: only an `async_copy` has its swizzle drawn, not a `tensor_copy`";
            return Err(Stop::Report(Status::Unsupported, text.into()));
        }
        other => {
            let name = other.name().replace('_', " ");
            let text = format!("error: a {name} has no swizzle, TMEM layout or schedule to draw");
            return Err(Stop::Report(Status::Unsupported, text));
        }
    }
    if shared.is_empty() && !accesses.is_empty() {
        return Err(Stop::bad_input(
            "--access is for a config that has a buffer in a GPU's shared memory",
        ));
    }
    let shared = shared.iter().map(|rows| rows.draw(accesses).map_err(Stop::bad_input));
    shared.chain(others.into_iter().map(Ok)).collect()
}

fn operands(mma: &Wgmma, swizzles: Option<Swizzles>) -> impl Iterator<Item = Rows> {
    let lhs = swizzles.as_ref().and_then(|it| it.lhs).map(|span| ("the lhs", mma.lhs_dtype, span));
    let rhs = swizzles.map(|it| ("the rhs", mma.rhs_dtype, it.rhs));
    lhs.into_iter().chain(rhs).map(|(name, dtype, span)| Rows::of_tile(name, dtype, span))
}
