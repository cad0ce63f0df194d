//! The line of the program that is calling, from its stack and its debug information.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use tilesim_isa::Site;

use crate::session::lock;

const MAX_FRAMES: usize = 24;

/// What a return address stands for: the innermost line first, and whether that is in `main`.
type Lines = (Vec<Site>, bool);

static KNOWN: LazyLock<Mutex<HashMap<usize, Lines>>> = LazyLock::new(Mutex::default);

pub fn caller() -> Site {
    let mut addresses = Vec::new();
    backtrace::trace(|frame| {
        addresses.push(frame.ip().addr());
        addresses.len() < MAX_FRAMES
    });
    let (mut known, mut lines) = (lock(&KNOWN), Vec::new());
    for address in addresses {
        let (own, is_main) = known.entry(address).or_insert_with(|| resolve(address));
        lines.extend(own.iter().cloned());
        if *is_main {
            break;
        }
    }
    lines.dedup();
    lines.into_iter().rev().reduce(|caller, site| site.called_from(&caller)).unwrap_or_default()
}

/// The start and the file of the library that has this code.
pub fn library(address: usize) -> Option<(usize, String)> {
    // SAFETY: `dladdr` only compares the address, and on success leaves the loader's own string.
    unsafe {
        let mut about: libc::Dl_info = std::mem::zeroed();
        let is_found =
            libc::dladdr(address as *const c_void, &mut about) != 0 && !about.dli_fname.is_null();
        is_found.then(|| {
            (about.dli_fbase.addr(), CStr::from_ptr(about.dli_fname).to_string_lossy().into())
        })
    }
}

fn resolve(address: usize) -> Lines {
    let own = library((caller as fn() -> Site) as usize).map(|it| it.0);
    let is_system = |file: &str| ["/libc.so", "/libstdc++.so"].iter().any(|it| file.contains(it));
    let (mut lines, mut is_main) = (Vec::new(), false);
    if library(address).is_some_and(|(start, file)| Some(start) != own && !is_system(&file)) {
        backtrace::resolve(address as *mut c_void, |symbol| {
            is_main |= symbol.name().is_some_and(|name| name.as_bytes() == b"main");
            if let (Some(file), Some(line @ 1..)) =
                (symbol.filename().filter(|it| is_users(it)), symbol.lineno())
            {
                lines.push(Site::new(file.to_string_lossy(), line));
            }
        });
    }
    (lines, is_main)
}

/// The rest are the toolkit's wrappers, `nvcc`'s own stubs, and the standard libraries.
fn is_users(file: &Path) -> bool {
    let wrappers = ["cuda_runtime.h", "crt/host_runtime.h", "crt/device_functions.h"];
    let text = file.to_string_lossy();
    !wrappers.iter().any(|it| file.ends_with(it))
        && !text.ends_with(".stub.c")
        && !["/include/c++/", "/include/cccl/"].iter().any(|it| text.contains(it))
}
