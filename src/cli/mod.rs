//! The `tilesim` command. It is a library function so that the Python package can be the command too.

mod answer;
mod arrays;
mod check;
mod choice;
mod conform;
mod cuda;
mod explain;
mod fuzz;
mod inputs;
mod operations;
mod outputs;
mod ptx;
mod replay;
mod run;
mod source;
mod status_line;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use clap::{CommandFactory, Parser, Subcommand};

pub use self::status_line::show_status;
use tilesim_runtime::files::terminal::{Visible, visible};

/// Standard output. It and [`complain`] are the ways to the terminal.
type Out = Visible<BufWriter<io::StdoutLock<'static>>>;

/// What a shell reports for a process that a closed pipe ended.
const CLOSED_PIPE: u8 = 141;

/// Checks and runs Hopper, Blackwell and TPU operations on a CPU.
#[derive(Parser)]
#[command(name = "tilesim", bin_name = "tilesim", version, after_help = EXAMPLE_AND_STATUSES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLE_AND_STATUSES: &str = "\
Example:
  tilesim check copy.toml

For a JAX script, run `python -m tilesim --target b200 script.py`.

Exit status: 0 all is well, 1 a kernel, config or case is at fault, 2 bad usage or unreadable input, \
3 unsupported.";

#[derive(Subcommand)]
enum Command {
    /// Says whether each config is legal, and if not, why and what would be
    Check(check::Arguments),
    /// Runs one config, a PTX launch or a captured launch
    Run(run::Arguments),
    /// Draws a config's swizzle, TMEM layout or block schedule
    Explain(explain::Arguments),
    /// Replays golden cases
    Conform(conform::Arguments),
    /// Draws configs, holds their runs against independent references, and shrinks failures
    Fuzz(fuzz::Arguments),
    /// Builds a CUDA program for `exec`
    Nvcc(cuda::Arguments),
    /// Runs a CUDA program on an emulated GPU
    Exec(cuda::Arguments),
    /// Prints a shell's completion script
    #[command(after_help = "Example:\n  source <(tilesim completions bash)")]
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

/// The exit status. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Well = 0,
    Fault = 1,
    BadInput = 2,
    Unsupported = 3,
    Interrupted = 130,
}

/// What ends a command early.
#[derive(Debug)]
enum Stop {
    /// With the whole text for standard error.
    Report(Status, String),
    Stdout(io::Error),
}

impl Stop {
    fn bad_input(cause: impl Display) -> Stop {
        Stop::Report(Status::BadInput, format!("error: {cause}"))
    }

    fn cannot_write(path: &Path, cause: impl Display) -> Stop {
        Stop::bad_input(format!("cannot write {}: {cause}", path.display()))
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Stop {
        Stop::Stdout(error)
    }
}

/// Runs the command, whose own name comes first in `arguments`, and returns its exit status.
/// `python` is the interpreter that it runs in, if any.
pub fn main(arguments: impl IntoIterator<Item = OsString>, python: Option<OsString>) -> u8 {
    let command = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments.command,
        // It quotes the arguments, which may be the names of anyone's files.
        Err(usage) if usage.use_stderr() => {
            complain(usage.to_string().trim_end());
            return Status::BadInput as u8;
        }
        Err(help) => {
            let _ = help.print();
            return Status::Well as u8;
        }
    };
    let out = &mut Visible(BufWriter::new(io::stdout().lock()));
    let result = match command {
        Command::Check(arguments) => check::check(&arguments, out),
        Command::Run(arguments) => run::run(&arguments, out),
        Command::Explain(arguments) => explain::explain(&arguments, out),
        Command::Conform(arguments) => conform::conform(&arguments, out),
        Command::Fuzz(arguments) => fuzz::fuzz(&arguments, python, out),
        Command::Nvcc(arguments) => cuda::hand_over("nvcc", &arguments, python),
        Command::Exec(arguments) => cuda::hand_over("exec", &arguments, python),
        Command::Completions { shell } => completions(shell, out),
    };
    match out.flush().map_err(Stop::from).and(result) {
        Ok(status) => status as u8,
        Err(Stop::Report(status, text)) => {
            complain(text);
            status as u8
        }
        Err(Stop::Stdout(error)) if error.kind() == io::ErrorKind::BrokenPipe => CLOSED_PIPE,
        Err(Stop::Stdout(error)) => {
            complain(format!("error: cannot write to standard output: {error}"));
            Status::BadInput as u8
        }
    }
}

fn completions(shell: clap_complete::Shell, out: &mut impl Write) -> Result<Status, Stop> {
    // `generate` panics if its writer fails, which a vector never does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "tilesim", &mut script);
    out.write_all(&script)?;
    Ok(Status::Well)
}

/// `eprintln!` without its panic. If standard error is closed, nobody is left to tell.
fn complain(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", visible(&text.to_string()));
}
