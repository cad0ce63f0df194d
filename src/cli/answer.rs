//! A command's answer: lines for people, or with `--json` the same facts as one object.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use serde_json::{Map, Value, json};

use super::{Out, Status, Stop, complain};
use crate::single::Tensor;
use crate::{Dtype, Target};

/// How many elements of an array are shown.
const SHOWN: usize = 4;

pub struct Answer<'a> {
    out: &'a mut Out,
    object: Option<Map<String, Value>>,
    has_stdout: bool,
}

/// The object is printed even if `work` fails. It always has `ok`, `error` and each of `lists`.
pub fn answer(
    out: &mut Out,
    is_json: bool,
    lists: &[&str],
    work: impl FnOnce(&mut Answer) -> Result<Status, Stop>,
) -> Result<Status, Stop> {
    let lists = lists.iter().map(|&key| (key.to_owned(), json!([])));
    let object = is_json.then(|| lists.chain([("error".to_owned(), Value::Null)]).collect());
    let mut answer = Answer { out, object, has_stdout: true };
    let result = work(&mut answer);
    if let Err(Stop::Report(_, text)) = &result {
        answer.set("error", text.trim_start_matches("error: "));
    }
    answer.set("ok", matches!(result, Ok(Status::Well)));
    if let Some(object) = answer.object {
        writeln!(answer.out, "{}", Value::Object(object))?;
    }
    result
}

impl Answer<'_> {
    pub fn is_json(&self) -> bool {
        self.object.is_some()
    }

    /// An output file takes standard output, so the lines for people go to standard error.
    pub fn leave_stdout(&mut self) {
        self.has_stdout = false;
    }

    /// For people only.
    pub fn say(&mut self, line: impl Display) -> io::Result<()> {
        if !self.has_stdout {
            complain(line);
        } else if !self.is_json() {
            writeln!(self.out, "{line}")?;
        }
        Ok(())
    }

    /// As [`Answer::say`]. `text` is told whether to use colours, and must quote nothing of a user's.
    pub fn paint(&mut self, text: impl Fn(bool) -> String) -> io::Result<()> {
        let is_coloured = self.has_stdout
            && !self.is_json()
            && io::stdout().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        if is_coloured { writeln!(self.out.0, "{}", text(true)) } else { self.say(text(false)) }
    }

    /// For JSON only.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        if let Some(object) = &mut self.object {
            object.insert(key.to_owned(), value.into());
        }
    }

    /// For JSON only.
    pub fn push(&mut self, list: &str, item: impl Into<Value>) {
        let items = self.object.as_mut().and_then(|object| object.get_mut(list)?.as_array_mut());
        if let Some(items) = items {
            items.push(item.into());
        }
    }

    pub fn heading(&mut self, name: &str, target: Target) -> io::Result<()> {
        self.set("name", name);
        self.set("target", target.to_string());
        self.say(format_args!("{name} on {target}"))
    }

    pub fn note(&mut self, line: String) -> io::Result<()> {
        self.say(&line)?;
        self.push("notes", line);
        Ok(())
    }

    /// What a kernel printed. It is flushed, so that it comes before any report.
    pub fn printed(&mut self, text: &str) -> io::Result<()> {
        if self.is_json() {
            self.set("printed", text);
            return Ok(());
        }
        if !self.has_stdout {
            return text.lines().try_for_each(|line| self.say(line));
        }
        self.out.write_all(text.as_bytes())?;
        self.out.flush()
    }

    pub fn wrote(&mut self, path: &Path) -> io::Result<()> {
        self.push("wrote", path.display().to_string());
        self.say(format_args!("wrote {}", path.display()))
    }

    /// Such as `LABEL: float32[64, 128] = 0.5, -1, 0.25, 0, ... (-1 to 1)`.
    pub fn array(
        &mut self,
        list: &str,
        name: &str,
        label: &str,
        tensor: &Tensor,
    ) -> io::Result<()> {
        let (dtype, shape, values) = (tensor.dtype(), tensor.shape(), tensor.values());
        let first: Vec<f64> = values.iter().take(SHOWN).copied().collect();
        let [min, max] = [f64::min, f64::max].map(|pick| values.fold(f64::NAN, |a, &b| pick(a, b)));
        let nans = values.iter().filter(|value| value.is_nan()).count();

        let shown: Vec<_> = first.iter().map(|&value| show(dtype, value)).collect();
        let mut text = format!("{label}: {dtype}{shape:?} = {}", shown.join(", "));
        if values.len() > SHOWN {
            let nans = if nans > 0 { format!(", and {nans} NaN") } else { String::new() };
            text += &format!(", ... ({} to {}{nans})", show(dtype, min), show(dtype, max));
        }
        let item = json!({
            "name": name, "dtype": dtype, "shape": shape,
            "first": first, "min": min, "max": max, "nans": nans,
        });
        self.push(list, item);
        self.say(text)
    }
}

fn show(dtype: Dtype, value: f64) -> String {
    match dtype {
        Dtype::Float(_) if value != 0.0 && !(1e-3..1e6).contains(&value.abs()) => {
            format!("{value:.3e}")
        }
        Dtype::Float(_) => format!("{value:.4}"),
        _ if value.abs() >= 1e15 => format!("{value:.3e}"),
        _ => value.to_string(),
    }
}
