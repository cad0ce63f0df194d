//! Checks the tensor core against results that others measured on a B200. The data is not ours to
//! ship, so it is read from the folder that `TILESIM_B200_PUBLISHED` names.

use std::io::{Write, stderr};
use std::path::Path;

#[test]
fn every_row_has_the_published_bits() {
    let Some(folder) = std::env::var_os("TILESIM_B200_PUBLISHED") else {
        // The test harness would swallow `eprintln!`.
        return stderr().write_all(b"skipped: TILESIM_B200_PUBLISHED is not set\n").unwrap();
    };
    let mut rows = 0;
    tilesim_conformance::run(Path::new(&folder), |case| {
        assert!(case.outcome.is_ok(), "{case}");
        rows += 1;
    })
    .unwrap();
    assert_eq!(rows, 59 + 5 * 5000);
}
