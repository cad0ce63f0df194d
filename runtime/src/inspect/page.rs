//! The report page: one HTML file, whose script draws the data that is gathered here.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Value, json};
use tilesim_emulator::probe::{Buffer, Moment};

use super::Replay;
use super::heat_map::HeatMap;
use super::sources::CONTEXT;
use super::window::Window;
use crate::files::replace::replace;
use crate::report::{all_notes, callers, label};
use crate::{Error, Finding, Party, Reason, Site, StandIn};

const MAX_FINDINGS: usize = 20;
const MAX_BUFFERS: usize = 48;
const MAX_BARRIERS: usize = 256;

/// The lines that events and elements refer to by number.
#[derive(Default)]
struct Lines(Vec<Site>);

impl Lines {
    fn number(&mut self, site: &Site) -> usize {
        let known = self.0.iter().position(|it| it.line == site.line && it.file == site.file);
        known.unwrap_or_else(|| {
            self.0.push(site.clone());
            self.0.len() - 1
        })
    }
}

impl Replay {
    pub fn page(&self) -> String {
        // With no `<` in it, no text can end the element that holds the data.
        let data = self.page_data().to_string().replace('<', "\\u003c");
        let (style, script) = (include_str!("page/style.css"), include_str!("page/draw.js"));
        format!(include_str!("page/frame.html"), style = style, data = data, script = script)
    }

    pub fn save_page(&self, path: &Path) -> io::Result<()> {
        replace(path, |mut file| file.write_all(self.page().as_bytes()))
    }

    fn page_data(&self) -> Value {
        let lines = &mut Lines::default();
        let shown: Vec<_> = self.findings().rev().take(MAX_FINDINGS).collect();
        let findings: Vec<_> = shown.iter().map(|it| self.finding_data(it, lines)).collect();
        let start = shown.is_empty().then(|| self.window_data(None, lines));
        let memory = self.history.memory.as_ref().map(|(moment, memory)| {
            let buffers = memory.buffers.iter().take(MAX_BUFFERS);
            let barriers = memory.barriers.iter().take(MAX_BARRIERS);
            json!({
                "moment": match moment {
                    Moment::End => "at the end",
                    Moment::Finding => "just after the first finding",
                    Moment::Failure => "where the run stopped",
                },
                "buffers": buffers.map(|it| buffer_data(it, &shown, lines)).collect::<Vec<_>>(),
                "barriers": barriers.map(|it| json!([it.name, it.owner, it.state()])).collect::<Vec<_>>(),
                "omitted": memory.buffers.len().saturating_sub(MAX_BUFFERS)
                    + memory.barriers.len().saturating_sub(MAX_BARRIERS),
            })
        });
        let line = |site: &Site| {
            let text = self.sources.line(&site.file, site.line).unwrap_or_default();
            json!({"place": site.to_string(), "text": text.trim()})
        };
        let failure = self.failure.as_ref().filter(|error| !matches!(error, Error::Finding(_)));
        json!({
            "name": self.launch.name,
            "target": self.launch.target,
            "seed": self.seed.to_string(),
            "events": self.history.timeline.end(),
            "failure": failure.map(Error::to_string),
            "verdict": self.report.verdict.as_ref().map(|it| json!({
                "deterministic": it.deterministic,
                "reasons": it.reasons.iter().map(Reason::to_string).collect::<Vec<_>>(),
                "waivers": it.waivers,
                "stand_ins": it.stand_ins.iter().map(StandIn::to_string).collect::<Vec<_>>(),
            })),
            "printed": self.report.printed.lines().take(100).collect::<Vec<_>>(),
            "findings": findings,
            "omitted": self.findings().count() - shown.len(),
            "start": start,
            "memory": memory,
            "lines": lines.0.iter().map(line).collect::<Vec<_>>(),
        })
    }

    fn finding_data(&self, finding: &Finding, lines: &mut Lines) -> Value {
        let side = |party: &Party| {
            let Site { file, line, .. } = &party.site;
            let numbers = line.saturating_sub(CONTEXT)..=line.saturating_add(CONTEXT);
            let source =
                numbers.filter_map(|number| Some((number, self.sources.line(file, number)?)));
            let source: Vec<_> = source.collect();
            let text = |it: &Site| self.sources.line(&it.file, it.line).unwrap_or_default().into();
            json!({
                "place": party.site.to_string(),
                "line": line,
                "label": label(party),
                "source": source,
                "callers": callers(&party.site, text),
            })
        };
        let replay = finding.seed.map(|seed| format!("`seed={seed}` replays this run"));
        json!({
            "severity": finding.severity,
            "kind": finding.kind,
            "message": finding.message,
            "sides": std::iter::once(&finding.at).chain(&finding.other).map(side).collect::<Vec<_>>(),
            "notes": all_notes(finding).chain(replay).collect::<Vec<_>>(),
            "help": finding.help,
            "window": self.window_data(finding.seed.is_none().then_some(finding), lines),
        })
    }

    fn window_data(&self, finding: Option<&Finding>, lines: &mut Lines) -> Value {
        let Window { events, sides, fills } = Window::new(&self.history, finding);
        let tracks = Vec::from_iter(events.values().map(|it| it.track).collect::<BTreeSet<_>>());
        let events = events.iter().map(|(id, event)| {
            json!({
                "id": id,
                "track": tracks.binary_search(&event.track).ok(),
                "kind": event.kind,
                "label": event.label,
                "count": event.count,
                "line": lines.number(&self.history.timeline.sites[event.site]),
                "causes": event.causes[..],
            })
        });
        let slots = fills.iter().map(|((owner, buffer), fills)| {
            let steps: Vec<_> = fills.iter().map(|it| json!([it.step, it.slot, it.holds])).collect();
            json!({"owner": owner, "buffer": buffer, "is_by_copy": fills[0].track.block.is_some(), "steps": steps})
        });
        json!({
            "tracks": tracks.iter().map(|it| [it.name(), it.group()]).collect::<Vec<_>>(),
            "events": events.collect::<Vec<_>>(),
            "sides": sides,
            "slots": slots.collect::<Vec<_>>(),
        })
    }
}

fn buffer_data(buffer: &Buffer, findings: &[&Finding], lines: &mut Lines) -> Value {
    let about = findings.iter().find(|it| it.buffer.as_ref() == Some(&buffer.name));
    json!({
        "name": buffer.name,
        "space": buffer.space,
        "owner": buffer.owner,
        "dtype": buffer.dtype(),
        "shape": buffer.shape(),
        "is_logical": buffer.is_logical,
        "marked": about.and_then(|it| it.index.as_ref()).filter(|it| it.len() == buffer.shape().len()),
        "map": HeatMap::of(buffer, |site| lines.number(site)),
    })
}
