//! Judges cases on several threads, and hands them back in order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use tilesim_ops::config::Config;

use super::{End, guarded};

/// How far the threads may run ahead of the one that collects.
const BACKLOG: usize = 4096;
/// Waking for each case would cost a good part of what the case does.
const NAP: Duration = Duration::from_millis(5);

/// Where one thread gets its cases, and how it judges them.
pub trait Subject {
    fn draw(&mut self, position: u64) -> Config;

    fn judge(&mut self, config: &Config) -> End;
}

type Factory = Arc<dyn Fn() -> Box<dyn Subject> + Send + Sync>;
type Judged = (u64, Config, End);

pub struct Workers {
    subject: Factory,
    /// The positions that have not been handed back, and the first that no thread has taken.
    due: Range<u64>,
    untaken: Arc<AtomicU64>,
    channel: (SyncSender<Judged>, Receiver<Judged>),
    early: BTreeMap<u64, (Config, End)>,
    waiting_since: Instant,
    patience: Duration,
}

impl Workers {
    /// A case that takes longer than `patience` fails. Its thread is left behind, and replaced.
    pub fn start(
        positions: Range<u64>,
        threads: usize,
        patience: Duration,
        subject: impl Fn() -> Box<dyn Subject> + Send + Sync + 'static,
    ) -> std::io::Result<Workers> {
        let workers = Workers {
            subject: Arc::new(subject),
            untaken: Arc::new(positions.start.into()),
            due: positions,
            channel: sync_channel(BACKLOG),
            early: BTreeMap::new(),
            waiting_since: Instant::now(),
            patience,
        };
        (0..threads).try_for_each(|_| workers.spawn())?;
        Ok(workers)
    }

    fn spawn(&self) -> std::io::Result<()> {
        let (subject, untaken) = (self.subject.clone(), self.untaken.clone());
        let (sender, end) = (self.channel.0.clone(), self.due.end);
        let work = move || {
            let mut subject = subject();
            let positions = std::iter::repeat_with(|| untaken.fetch_add(1, Ordering::Relaxed));
            positions.take_while(|&position| position < end).try_for_each(|position| {
                let config = subject.draw(position);
                let end = guarded(&config, |config| subject.judge(config));
                sender.send((position, config, end)).ok()
            })
        };
        std::thread::Builder::new().spawn(work).map(drop)
    }

    pub fn is_done(&self) -> bool {
        self.due.is_empty()
    }

    /// The next case with its position, or `None` after a short wait for it.
    pub fn poll(&mut self) -> std::io::Result<Option<Judged>> {
        let position = self.due.start;
        while !self.early.contains_key(&position)
            && let Ok((arrived, config, end)) = self.channel.1.try_recv()
        {
            // One that has been given up on may yet end.
            if arrived >= position {
                self.early.insert(arrived, (config, end));
            }
        }
        let (config, end) = match self.early.remove(&position) {
            Some(judged) => judged,
            None if self.waiting_since.elapsed() < self.patience => {
                std::thread::sleep(NAP);
                return Ok(None);
            }
            None => {
                self.spawn()?;
                let config = (self.subject)().draw(position);
                let cause = format!("{}: {}", config.operation.name(), Workers::ENDLESS);
                (config, End::Failed { cause, detail: format!("it took over {:?}", self.patience) })
            }
        };
        (self.due.start, self.waiting_since) = (position + 1, Instant::now());
        Ok(Some((position, config, end)))
    }

    /// How the cause of a case that was given up on ends.
    pub const ENDLESS: &str = "endless";
}
