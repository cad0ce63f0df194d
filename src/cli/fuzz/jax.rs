//! Asks the installed JAX about configs, in a process of its own, and compares its answers with ours.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde::Deserialize;
use tilesim_conformance::fuzz::{End, without_numbers};

use super::Stop;
use crate::config::{Config, Operation, Rule};

const ORACLE: [&str; 2] = ["-m", "tilesim._jax.oracle"];

/// These refuse what JAX takes for granted or leaves to the driver, so it has no text for them.
const OUR_OWN_RULES: &[&str] = &[
    "block-size",
    "cluster-size",
    "copy-malformed",
    "copy-target",
    "mma-size",
    "needs-tpu",
    "splat-dtype",
    "splat-shape",
    "splat-target",
    "swizzle-size",
    "tcgen05-integers",
    "tcgen05-target",
    // Its text is JAX's documented one, which JAX itself does not reach.
    "tcgen05-tmem-transpose",
    "tmem-batch",
    "tmem-element-width",
    "tmem-plain-store-warpgroup",
    "tmem-size",
    "tmem-target",
    "wgmma-lhs-space",
    "wgmma-target",
];

#[derive(Clone, Debug)]
pub struct Installed {
    python: OsString,
    pub version: String,
}

impl Installed {
    /// In the interpreter that runs this command, or else in `$PYTHON` or `python3`.
    pub fn find(own: Option<OsString>) -> Result<Installed, Stop> {
        let python = own.or(std::env::var_os("PYTHON")).unwrap_or("python3".into());
        let output = Command::new(&python).args(ORACLE).arg("--version").output();
        let cause = match output {
            Ok(output) if output.status.success() => {
                let version = String::from_utf8_lossy(&output.stdout).trim().to_owned();
                return Ok(Installed { python, version });
            }
            Ok(output) => {
                String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or("").into()
            }
            Err(cause) => cause.to_string(),
        };
        Err(Stop::bad_input(format!(
            "--differential needs tilesim and JAX in {}; run `pip install 'tilesim[jax]'`, or name \
             another interpreter in $PYTHON: {cause}",
            python.display()
        )))
    }
}

/// `python/tilesim/_jax/oracle.py` says what each means.
#[derive(Deserialize)]
#[serde(tag = "answer", rename_all = "snake_case")]
enum Answer {
    Accepted,
    Refused { class: String, message: String, is_whole: bool },
    Crashed { class: String, message: String },
}

pub struct Oracle {
    jax: Installed,
    process: Option<(Child, BufReader<ChildStdout>)>,
}

impl Oracle {
    pub fn new(jax: Installed) -> Oracle {
        Oracle { jax, process: None }
    }

    pub fn judge(&mut self, config: &Config) -> End {
        if matches!(&config.operation, Operation::Tcgen05Mma(mma) if mma.ptx.is_some()) {
            return End::Undecided("JAX lacks `ptx`".to_owned());
        }
        let Ok(answer) = self.ask(config) else {
            self.end();
            return End::Undecided("JAX's process died or hung".to_owned());
        };
        let (ours, op) = (config.check(), config.operation.name());
        let (cause, theirs) = match (&ours, answer) {
            (Ok(()), Answer::Accepted) => return End::Passed,
            (Ok(()), Answer::Crashed { class, message }) => {
                return End::Undecided(format!("JAX crashes with {class}: {message}"));
            }
            (Err(ours), answer) if OUR_OWN_RULES.contains(&ours.name()) => {
                return match answer {
                    Answer::Accepted => End::Undecided(format!("JAX lacks {}", ours.name())),
                    _ => End::Refused(ours.name()),
                };
            }
            (Err(ours), Answer::Crashed { .. }) => return End::Refused(ours.name()),
            (Err(ours), Answer::Accepted) => {
                (format!("only tilesim refuses, by the rule {}", ours.name()), "ok".into())
            }
            (ours, Answer::Refused { class, message, is_whole }) => {
                let theirs = format!("{class}: {message}");
                let Err(ours) = ours else {
                    let cause = format!("{op}: only JAX refuses: {}", without_numbers(&theirs));
                    return End::Failed { cause, detail: format!("JAX: {theirs}") };
                };
                let text = format!("{}: {ours}", ours.class());
                if text == theirs || (!is_whole && text.starts_with(&theirs)) {
                    return End::Refused(ours.name());
                }
                (format!("{} for {}", ours.name(), without_numbers(&theirs)), theirs)
            }
        };
        let ours = ours.err().map_or("ok".into(), |ours| format!("{}: {ours}", ours.class()));
        End::Failed {
            cause: format!("{op}: {cause}"),
            detail: format!("JAX: {theirs}\ntilesim: {ours}"),
        }
    }

    fn ask(&mut self, config: &Config) -> io::Result<Answer> {
        let (child, answers) = match &mut self.process {
            Some(process) => process,
            empty => {
                let mut command = Command::new(&self.jax.python);
                command.args(ORACLE).stdin(Stdio::piped()).stdout(Stdio::piped());
                let mut child = command.stderr(Stdio::null()).spawn()?;
                let answers = BufReader::new(child.stdout.take().expect("it is piped"));
                empty.insert((child, answers))
            }
        };
        let question = format!("{}\n", serde_json::json!(config));
        child.stdin.as_mut().expect("it is piped").write_all(question.as_bytes())?;
        let mut line = String::new();
        answers.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    fn end(&mut self) {
        if let Some((mut child, _)) = self.process.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl Drop for Oracle {
    fn drop(&mut self) {
        self.end();
    }
}
