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

/// Standard output. Only it and [`complain`] write to the terminal.
type Out = Visible<BufWriter<io::StdoutLock<'static>>>;

/// What a shell reports for a process that a closed pipe ended.
const CLOSED_PIPE: u8 = 141;

/// Runs GPU and TPU kernels on a CPU, and checks them for races and other errors.
#[derive(Parser)]
#[command(name = "tilesim", bin_name = "tilesim", version, after_help = EXAMPLE_AND_STATUSES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLE_AND_STATUSES: &str = "\
A config is a JSON or TOML file that describes one copy, MMA or block spec.

Examples:
  tilesim check copy.toml
  tilesim exec --target h100 ./program

To check the Pallas or Triton kernels of a script, run `python -m tilesim --target b200 script.py`.

Exit status:
  0  success
  1  a kernel has an error, a config is illegal, or a case fails
  2  bad usage or unreadable input
  3  tilesim does not support something in the input";

#[derive(Subcommand)]
enum Command {
    /// Check whether configs are legal, and suggest legal values for those that are not
    Check(check::Arguments),
    /// Run one config, a PTX kernel, or a capture (a launch saved with its inputs)
    Run(run::Arguments),
    /// Draw a config's swizzle, TMEM layout or block schedule
    Explain(explain::Arguments),
    /// Compare tilesim's results with recorded ones, such as those of a real chip
    Conform(conform::Arguments),
    /// Run random configs, compare the results with a reference, and minimize failures
    Fuzz(fuzz::Arguments),
    /// Build a CUDA program for `tilesim exec`
    Nvcc(cuda::Arguments),
    /// Run a CUDA program on an emulated GPU
    Exec(cuda::Arguments),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(tilesim completions bash)")]
    Completions {
        /// The shell that you use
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
    let arguments = Vec::from_iter(arguments);
    let command = match Arguments::try_parse_from(&arguments) {
        Ok(arguments) => arguments.command,
        // It quotes the arguments, which may be the names of anyone's files.
        Err(usage) if usage.use_stderr() => {
            complain(usage.to_string().trim_end());
            if arguments.iter().any(|it| Path::new(it).extension().is_some_and(|it| it == "py")) {
                complain("\nTo check a script, run `python -m tilesim --target TARGET script.py`.");
            }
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
