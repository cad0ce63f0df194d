//! A test can show as ignored only if that is known when it is compiled.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(b200_published)");
    println!("cargo::rerun-if-env-changed=TILESIM_B200_PUBLISHED");
    if std::env::var_os("TILESIM_B200_PUBLISHED").is_some_and(|folder| !folder.is_empty()) {
        println!("cargo::rustc-cfg=b200_published");
    }
}
