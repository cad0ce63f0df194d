//! Decides which core runs, and notices when none can.
//!
//! The cores have fixed priorities, which the seed picks. At every wait, the first that can move
//! takes over. So the last is as late as any schedule could make it, and finds its semaphores
//! holding every signal that could have overtaken another.

use super::core::Core;
use super::interpreter::Progress;
use crate::Stop;
use crate::random::Random;
use crate::tpu::events::Observer;
use crate::tpu::units::Bus;

pub(super) fn run(cores: &mut [Core], bus: &mut Bus<impl Observer>, seed: u64) -> Result<(), Stop> {
    let mut order: Vec<usize> = (0..cores.len()).collect();
    if seed != 0 {
        Random(seed).shuffle(&mut order);
    }
    while let Some(rank) = order.iter().position(|&at| cores[at].can_move(&bus.memory)) {
        let running = order[rank];
        match cores[running].run(bus) {
            // A core that polls would starve the one that it is waiting for.
            Ok(Progress::Polled) => order[rank..].rotate_left(1),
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
        finding.notes.extend(others.filter_map(|(_, core)| core.describe(&bus.memory)));
    }
    stop
}
