//! The line on the terminal that follows long work: a launch, or a campaign of either fuzzer.

use std::io::Write;

use console::{Term, truncate_str};

use tilesim_runtime::files::terminal::visible;

/// Replaces the line, if standard error is a terminal that can erase one. An empty `text` clears it.
pub fn show_status(text: impl FnOnce() -> String) {
    let terminal = Term::buffered_stderr();
    if !terminal.is_term() || std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
        return;
    }
    // A line that wrapped could not be erased.
    let columns = usize::from(terminal.size().1).saturating_sub(1);
    let text = visible(&text()).replace(['\n', '\t'], " ");
    let _ = terminal.clear_line();
    let _ = (&terminal).write_all(truncate_str(&text, columns, "").as_bytes());
    let _ = terminal.flush();
}
