//! The timeline in the JSON Trace Event format, which Perfetto opens.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::{Value, json};
use tilesim_emulator::probe::Track;

use super::Replay;
use crate::files::replace::replace;

const NOTICE: &str = "order, not time";
/// The format counts microseconds. Each event gets so many, and fills all but one.
const TICKS: u64 = 10;

impl Replay {
    pub fn save_timeline(&self, path: &Path) -> io::Result<()> {
        replace(path, |file| {
            let mut out = BufWriter::new(file);
            self.write_timeline(&mut out)?;
            out.flush()
        })
    }

    fn write_timeline(&self, out: &mut impl Write) -> io::Result<()> {
        let timeline = &self.history.timeline;
        let about = json!({
            "shows": NOTICE,
            "kernel": self.launch.name,
            "target": self.launch.target,
            "seed": self.seed,
            "dropped_events": timeline.dropped,
        });
        write!(out, "{{\"otherData\":{about},\"traceEvents\":[")?;
        let mut separator = "\n";
        let mut emit =
            |event: Value| write!(out, "{}{event}", std::mem::replace(&mut separator, ",\n"));

        let mut tracks = BTreeMap::new();
        tracks.extend(timeline.events().map(|(_, event)| (event.track, (0, 0))));
        let (mut pid, mut group) = (0, None);
        for (tid, (track, ids)) in (1..).zip(&mut tracks) {
            if group.replace((track.device, track.block)) != Some((track.device, track.block)) {
                pid = tid;
                let name = format!("{} ({NOTICE})", track.group());
                emit(
                    json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}),
                )?;
            }
            *ids = (pid, tid);
            let name = json!({"name": track.name()});
            emit(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": name}))?;
        }

        let mut arrows = 0;
        for (id, event) in timeline.events() {
            let ((pid, tid), site) = (tracks[&event.track], &timeline.sites[event.site]);
            let source = self.sources.line(&site.file, site.line).map(str::trim);
            emit(json!({
                "ph": "X", "name": event.label, "cat": event.kind, "pid": pid, "tid": tid,
                "ts": id * TICKS, "dur": TICKS - 1,
                "args": {"line": site.to_string(), "source": source, "count": event.count},
            }))?;
            for (cause, earlier) in
                event.causes.iter().filter_map(|&id| Some((id, timeline.get(id)?)))
            {
                arrows += 1;
                for (phase, at, track) in [("s", cause, earlier.track), ("f", id, event.track)] {
                    let (pid, tid) = tracks[&track];
                    emit(json!({
                        "ph": phase, "bp": "e", "name": "releases", "cat": "releases", "id": arrows,
                        "pid": pid, "tid": tid, "ts": at * TICKS + 1,
                    }))?;
                }
            }
        }
        for finding in self.findings() {
            let track = Track::of(&finding.at.actor).and_then(|track| tracks.get(&track));
            let (pid, tid) = track.copied().unwrap_or((1, 1));
            emit(json!({
                "ph": "i", "s": "t", "name": format!("{}: {}", finding.kind, finding.message),
                "cat": "finding", "pid": pid, "tid": tid,
                "ts": self.history.moment_of(finding) * TICKS,
                "args": {"report": self.render(finding)},
            }))?;
        }
        writeln!(out, "\n]}}")
    }
}
