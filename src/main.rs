use std::process::ExitCode;

fn main() -> ExitCode {
    tilesim::cli::main(std::env::args_os(), None).into()
}
