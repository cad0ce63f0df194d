//! Shows maturin the CUDA runtime's stand-in, which Cargo builds as a dependency of this crate.

use std::path::PathBuf;
use std::{env, fs, io};

const LIBRARY: &str = "libtilesim_cuda.so";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let link = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it")).join(LIBRARY);
    _ = fs::remove_file(&link);
    if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        return fs::write(link, "");
    }
    // A link, since the library is not there yet.
    std::os::unix::fs::symlink(format!("../../../deps/{LIBRARY}"), link)
}
