//! The host of a program that `tilesim exec` has started. It shows findings as they come, and logs all
//! for `exec`, so that a crash loses nothing.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde::Deserialize;
use serde_json::{Value, json};
use tilesim_isa::Target;
use tilesim_runtime::context::Notice;
use tilesim_runtime::files::terminal::visible;
use tilesim_runtime::inspect::Settings;
use tilesim_runtime::{Device, Kept, read_source};

use crate::session::{Host, Session, lock};

/// The JSON in `$TILESIM_EXEC`.
#[derive(Deserialize)]
struct Orders {
    target: Target,
    devices: usize,
    settings: Settings,
    ptxas: Option<PathBuf>,
    log: PathBuf,
    /// A folder for captures, which `exec` names afterwards.
    captures: Option<PathBuf>,
    /// If so, `exec` shows the findings that end no launch, since only it can tell which are new.
    has_baseline: bool,
}

struct Standalone {
    seed: u64,
    has_baseline: bool,
    log: File,
    captures: Option<PathBuf>,
    /// The kernels that have a capture.
    captured: Mutex<HashSet<String>>,
}

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

pub fn session() -> Option<Arc<Session>> {
    let Orders { target, devices, settings, ptxas, log, captures, has_baseline } =
        serde_json::from_str(&std::env::var("TILESIM_EXEC").ok()?).ok()?;
    let seed = settings.seed;
    let device = Arc::new(Device::new(settings, captures.is_none().then_some(false)));
    let log = File::options().append(true).open(log).ok()?;
    let host =
        Arc::new(Standalone { seed, has_baseline, log, captures, captured: Mutex::default() });
    Session::new((target, devices), device, ptxas, host)
}

fn show(text: &str) {
    _ = writeln!(std::io::stderr(), "{}", visible(text));
}

impl Standalone {
    fn save(&self, kept: &Kept) -> Result<Option<PathBuf>, Box<dyn std::error::Error>> {
        let Some(folder) = &self.captures else { return Ok(None) };
        let path = tempfile::NamedTempFile::new_in(folder)?.into_temp_path().keep()?;
        kept.capture(read_source)?.save(&path)?;
        Ok(Some(path))
    }
}

impl Host for Standalone {
    fn tell(&self, Notice { launch, outcome }: Notice) {
        let has_news = outcome.failure.is_some() || !outcome.findings.is_empty();
        // SAFETY: the bytes are there, and C's streams lock themselves. Through the program's own
        // buffer, they stay in order with what it prints.
        unsafe {
            libc::fwrite(outcome.printed.as_ptr().cast(), 1, outcome.printed.len(), stdout);
            if has_news {
                libc::fflush(stdout);
            }
        }
        let mut record = outcome.record(self.seed);
        record["printed"] = Value::Null;
        let findings = record["findings"]
            .as_array()
            .filter(|_| !self.has_baseline)
            .into_iter()
            .flatten()
            .chain([&record["failure"]["finding"]]);
        findings
            .filter_map(|finding| finding["report"].as_str())
            .for_each(|it| show(&format!("{it}\n")));
        record["failure"]["text"].as_str().into_iter().for_each(|it| show(&format!("error: {it}")));
        if let Some(launched) = launch {
            let (name, site) = (&launched.launch.name, &launched.launch.call_site);
            record["launch"] = json!({ "name": name, "file": site.file, "line": site.line, "repeat": launched.is_repeat });
            let is_wanted = |_: &&Kept| lock(&self.captured).insert(name.clone()) || has_news;
            match outcome.kept.as_ref().filter(is_wanted).map(|kept| self.save(kept)) {
                Some(Ok(path)) => record["capture"] = json!(path),
                Some(Err(cause)) => {
                    show(&format!("error: cannot save a capture of `{name}`: {cause}"))
                }
                None => {}
            }
        } else if !has_news {
            return;
        }
        // One write, since the program's other processes share the file.
        if let Err(cause) = (&self.log).write_all(format!("{record}\n").as_bytes()) {
            show(&format!(
                "error: tilesim cannot write its log, so the run cannot be judged: {cause}"
            ));
            std::process::abort();
        }
    }
}
