//! Error handling.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use tilesim_runtime::context::Answer;

use crate::boundary::{Api, LAST_ERROR, api};

/// A name and a description for each code.
static TEXTS: LazyLock<HashMap<c_int, [CString; 2]>> = LazyLock::new(|| {
    let rows = include_str!("errors.tsv").lines().filter_map(|line| {
        let mut fields = line.split('\t');
        let code = fields.next()?.parse().ok()?;
        Some((code, [CString::new(fields.next()?).ok()?, CString::new(fields.next()?).ok()?]))
    });
    rows.collect()
});

fn text(code: c_int, which: usize) -> *const c_char {
    TEXTS.get(&code).map_or(c"unrecognized error code".as_ptr(), |texts| texts[which].as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: c_int) -> *const c_char {
    text(code, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: c_int) -> *const c_char {
    text(code, 1)
}

api!(
    fn cudaGetLastError(api: &Api) -> Answer {
        let last = LAST_ERROR.take();
        api.state(|state| state.check()).and(last.map_or(Ok(()), Err))
    }

    fn cudaPeekAtLastError(api: &Api) -> Answer {
        api.state(|state| state.check()).and(LAST_ERROR.get().map_or(Ok(()), Err))
    }
);
