//! A finding laid out for people, over the lines of source that it names.

use std::collections::HashMap;
use std::fs;
use std::ops::{Range, RangeInclusive};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use tilesim_isa::decode_text;

use crate::files::terminal::visible;
use crate::{Finding, Party, Severity, Site};

const MAX_SOURCE_BYTES: u64 = 16 << 20;
const MAX_CALL_LETTERS: usize = 80;

/// The report of `finding`, which reads the source files that it names. A side whose line cannot
/// be read is given by its place alone. `seed` is that of the run, if the kernel got to run.
pub fn render(finding: &Finding, seed: Option<u64>) -> String {
    SourceFiles::default().render(finding, seed)
}

/// Reads each file once, however many findings name it.
#[derive(Default)]
pub struct SourceFiles(HashMap<String, Vec<String>>);

impl SourceFiles {
    pub fn render(&mut self, finding: &Finding, seed: Option<u64>) -> String {
        render_over(finding, seed, |file, wanted| {
            let lines = self.0.entry(file.to_owned()).or_insert_with(|| {
                read_source(file).unwrap_or_default().lines().map(|it| format!("{it}\n")).collect()
            });
            let rest = lines.get(*wanted.start() as usize - 1..).unwrap_or_default();
            rest[..wanted.count().min(rest.len())].concat()
        })
    }
}

/// As [`render`]. `read` gives some lines of a file, or as many of them as it has.
pub(crate) fn render_over(
    finding: &Finding,
    seed: Option<u64>,
    mut read: impl FnMut(&str, RangeInclusive<u32>) -> String,
) -> String {
    let level = match finding.severity {
        Severity::Warning => Level::WARNING,
        Severity::Error => Level::ERROR,
    };
    let mut report =
        Group::with_title(level.primary_title(&finding.message).id(<&str>::from(finding.kind)));

    let mut sides = vec![(AnnotationKind::Primary, &finding.at)];
    sides.extend(finding.other.iter().map(|party| (AnnotationKind::Context, party)));
    let mut notes = Vec::new();
    for in_file in sides.chunk_by(|a, b| a.1.site.file == b.1.site.file) {
        let path = &in_file[0].1.site.file;
        let lines = in_file.iter().map(|side| side.1.site.line).filter(|&line| line != 0);
        let first = lines.clone().min().unwrap_or(1);
        let source = read(path, first..=lines.max().unwrap_or(1));
        let mut marks = Vec::new();
        for &(kind, party) in in_file {
            let span = span(&source, party.site.line.saturating_sub(first - 1), party.site.column);
            let mut lines = callers(&party.site, |site| read(&site.file, site.line..=site.line));
            if span.is_none() || !lines.is_empty() {
                lines.insert(0, format!("at {}: {}", party.site, label(party)));
                notes.push(lines.join("\n"));
            }
            marks.extend(span.map(|span| kind.span(span).label(label(party))));
        }
        if !marks.is_empty() {
            let snippet = Snippet::source(source).line_start(first as usize);
            report = report.element(snippet.path(path).annotations(marks));
        }
    }

    notes.extend(all_notes(finding));
    let notes = notes.into_iter().map(|note| Level::NOTE.message(note));
    let help = finding.help.as_ref().map(|help| Level::HELP.message(help));
    let replay = finding
        .seed
        .or(seed)
        .map(|seed| Level::NOTE.message(format!("`seed={seed}` replays this run")));
    visible(&Renderer::plain().render(&[report.elements(notes.chain(help).chain(replay))]))
}

/// A line for each call that leads to `site`, with the start of the text that `read` gives for it.
pub(crate) fn callers(site: &Site, mut read: impl FnMut(&Site) -> String) -> Vec<String> {
    site.describe_callers(|caller| {
        let text = if caller.line == 0 { String::new() } else { read(caller) };
        let text = text.split("  #").next().unwrap_or_default().trim();
        match text.char_indices().nth(MAX_CALL_LETTERS) {
            _ if text.is_empty() => caller.to_string(),
            Some((end, _)) => format!("{caller}: {}...", &text[..end]),
            None => format!("{caller}: {text}"),
        }
    })
}

/// The finding's element, and then its own notes.
pub(crate) fn all_notes(finding: &Finding) -> impl Iterator<Item = String> {
    let element = finding.buffer.as_ref().zip(finding.index.as_ref()).map(|(buffer, index)| {
        if buffer.contains(' ') {
            format!("the element is {index:?} of {buffer}")
        } else if index.is_empty() {
            format!("the element is `{buffer}[...]`")
        } else {
            format!("the element is `{buffer}{index:?}`")
        }
    });
    element.into_iter().chain(finding.notes.iter().cloned())
}

pub(crate) fn label(Party { actor, action, .. }: &Party) -> String {
    if action.is_empty() { format!("in {actor}") } else { format!("{actor} {action}") }
}

/// Only a regular file with a size: a pipe or a terminal could block, and procfs has endless files.
pub fn read_source(path: &str) -> Option<String> {
    fs::metadata(path)
        .ok()
        .filter(|file| file.is_file() && (1..=MAX_SOURCE_BYTES).contains(&file.len()))?;
    fs::read(path).ok().map(|bytes| decode_text(&bytes))
}

/// The bytes to mark: the call or subscript that starts at `column`, or else the whole line.
fn span(source: &str, line: u32, column: u32) -> Option<Range<usize>> {
    let mut lines = source.split_inclusive('\n');
    let start: usize = lines.by_ref().take(line.checked_sub(1)? as usize).map(str::len).sum();
    let text = lines.next()?.trim_end();
    let code = text.split("  #").next()?.trim_end();
    let indent = code.len() - code.trim_start().len();
    let column = column as usize;
    let marked = match code.get(column..).filter(|_| column >= indent).and_then(operand_length) {
        Some(length) => column..column + length,
        None => indent..code.len(),
    };
    Some(start + marked.start..start + marked.end)
}

/// The length of a leading `a.b[…](…)`, if it has brackets. They may run to the end of the text.
fn operand_length(text: &str) -> Option<usize> {
    let mut depth = 0;
    let length = text.find(|c: char| {
        match c {
            '(' | '[' => depth += 1,
            ')' | ']' if depth > 0 => depth -= 1,
            _ => return depth == 0 && !(c.is_alphanumeric() || matches!(c, '_' | '.')),
        }
        false
    });
    Some(length.unwrap_or(text.len())).filter(|&length| text[..length].contains(['(', '[']))
}

#[cfg(test)]
mod tests {
    use super::span;

    #[test]
    fn marks_the_operand_at_the_column_or_else_the_line() {
        let source = "def f():\r\n  é[i] = a.at[0][f(1)] * b  # why\r\n  g(x,\n\n";
        let marked = |line, column| span(source, line, column).map(|span| &source[span]);
        assert_eq!(marked(2, 2), Some("é[i]"));
        assert_eq!(marked(2, 10), Some("a.at[0][f(1)]"));
        assert_eq!(marked(3, 2), Some("g(x,"));
        assert_eq!(marked(1, 0), Some("def f():"));
        // Before the code, inside a character, and past the end.
        for column in [0, 3, 99] {
            assert_eq!(marked(2, column), Some("é[i] = a.at[0][f(1)] * b"));
        }
        assert_eq!((marked(0, 0), marked(4, 0), marked(5, 0)), (None, Some(""), None));
    }
}
