//! Checks the tensor core against results that others measured on a B200. The data is not ours to
//! ship, so it is read from the folder that `TILESIM_B200_PUBLISHED` names.

use std::path::Path;

#[test]
#[cfg_attr(not(b200_published), ignore = "TILESIM_B200_PUBLISHED is not set")]
fn every_row_has_the_published_bits() {
    let folder =
        std::env::var_os("TILESIM_B200_PUBLISHED").expect("the data's folder is not named");
    let mut rows = 0;
    tilesim_conformance::run(Path::new(&folder), |case| {
        assert!(case.outcome.is_ok(), "{case}");
        rows += 1;
    })
    .unwrap();
    assert_eq!(rows, 59 + 5 * 5000);
}
