//! Decides which core runs, and notices when none can.
//!
//! The cores have fixed priorities, which the seed picks. At every wait, the first that can move
//! takes over. So the last is as late as any schedule could make it, and finds its semaphores
//! holding every signal that could have overtaken another.
//!
//! An exploring seed also switches cores after signals, delays the signals of DMAs, and sends the
//! running core to the back at a few turns, as PCT does (Burckhardt and others, 2010).

use super::core::Core;
use super::interpreter::Progress;
use crate::random::Random;
use crate::tpu::events::Observer;
use crate::tpu::units::Bus;
use crate::tpu::units::delays::Lateness;
use crate::{EXPLORING_SEEDS, Stop};

/// A delayed DMA completes after so many reads of semaphores, lest a loop that polls starve it.
const POLLS_PER_COMPLETION: u64 = 3;

struct Schedule {
    /// The cores, by falling priority.
    order: Vec<usize>,
    /// The turns after which a core loses its priority.
    changes: Vec<u64>,
    lateness: Lateness,
}

impl Schedule {
    fn new(cores: usize, seed: u64) -> Schedule {
        let (mut order, mut random): (Vec<_>, _) = ((0..cores).collect(), Random(seed));
        let mut changes = Vec::new();
        let lateness = match EXPLORING_SEEDS.contains(&seed).then(|| seed - EXPLORING_SEEDS.start) {
            None => {
                if seed != 0 {
                    random.shuffle(&mut order);
                }
                Lateness::Never
            }
            // The three extremes that seed 0 leaves.
            Some(0) => {
                order.reverse();
                Lateness::Always
            }
            Some(1) => {
                order.reverse();
                Lateness::Never
            }
            Some(2) => Lateness::Always,
            Some(number) => {
                random.shuffle(&mut order);
                // The length of the run is not known, so each scale gets its share of the seeds.
                let turns = (cores.max(1) as u64) << (1 + random.next() % 8);
                changes.extend((0..1 + random.next() % 3).map(|_| random.next() % turns));
                match number % 3 {
                    0 => Lateness::Sometimes(random),
                    1 => Lateness::Never,
                    _ => Lateness::Always,
                }
            }
        };
        Schedule { order, changes, lateness }
    }
}

pub(super) fn run(cores: &mut [Core], bus: &mut Bus<impl Observer>, seed: u64) -> Result<(), Stop> {
    let Schedule { mut order, changes, lateness } = Schedule::new(cores.len(), seed);
    bus.delays.lateness = lateness;
    let mut polls = 0;
    for turn in 0.. {
        let Some(rank) = order.iter().position(|&at| cores[at].can_move(&bus.memory)) else {
            if bus.delays.signal_oldest(&mut bus.memory) {
                continue;
            }
            break;
        };
        let running = order[rank];
        match cores[running].run(bus) {
            // A core that polls would starve the one that it is waiting for.
            Ok(Progress::Polled) => {
                order[rank..].rotate_left(1);
                polls += 1;
                if polls % POLLS_PER_COMPLETION == 0 {
                    bus.delays.signal_oldest(&mut bus.memory);
                }
            }
            Ok(_) if changes.contains(&turn) => order[rank..].rotate_left(1),
            Ok(_) => {}
            Err(stop) => return Err(with_the_others(stop, cores, running, bus)),
        }
    }
    match cores.iter().enumerate().find_map(|(at, core)| Some((at, core.deadlock(bus)?))) {
        Some((at, stop)) => Err(with_the_others(stop, cores, at, bus)),
        None => Ok(()),
    }
}

/// Adds what the other cores were doing when the run stopped, if they have to do with each other.
fn with_the_others(
    mut stop: Stop,
    cores: &[Core],
    culprit: usize,
    bus: &mut Bus<impl Observer>,
) -> Stop {
    cores.iter().for_each(|core| core.show_wait(bus));
    if let Stop::Finding(finding) = &mut stop {
        let others = cores.iter().enumerate().filter(|other| other.0 != culprit);
        // There are too many subcores to list, so one stands for all that do the same.
        let (is_brief, mut listed) =
            (bus.memory.topology.subcores.is_some(), Vec::<(_, String, u32)>::new());
        for (actor, state) in others.filter_map(|(_, core)| core.describe(&bus.memory)) {
            match listed.iter_mut().find(|it| is_brief && it.1 == state) {
                Some(same) => same.2 += 1,
                None => listed.push((actor, state, 0)),
            }
        }
        finding.notes.extend(listed.into_iter().map(|(actor, state, more)| match more {
            0 => format!("{actor} {state}"),
            _ => format!("{actor}, like {more} more, {state}"),
        }));
    }
    stop
}
