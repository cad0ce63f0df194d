//! Where the devices of one program wait for each other. It is the same for every kind of chip.
//!
//! Each device comes on a thread of its own. All but the last wait, and the last runs the kernel for
//! them all, in one scheduler. So the order of arrival decides nothing. No clock decides anything
//! either: devices are deadlocked once all of them wait here, at different places.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use tilesim_emulator::Interrupt;

/// How often a waiting device looks for an interrupt.
const POLL: Duration = Duration::from_millis(100);

/// A place in a program that some devices pass together, such as the call of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub number: u64,
    pub devices: usize,
}

/// Why a device does not get past a place. `E` is the program's own kind of error.
#[derive(Clone, Debug, PartialEq)]
pub enum Stuck<E> {
    /// The kernel has failed, or another device has left the program.
    Failed(E),
    /// Every place at which devices wait, with those devices, the lowest first.
    Deadlock(Vec<(Place, Vec<usize>)>),
    Interrupted,
}

type Ending<E> = Arc<OnceLock<Result<(), Stuck<E>>>>;

struct State<S, E> {
    devices: usize,
    /// The devices that wait at each place, and what they have brought.
    open: BTreeMap<Place, (BTreeMap<usize, S>, Ending<E>)>,
    stuck: Option<Stuck<E>>,
}

/// `S` is what a device brings, such as its buffers.
pub struct Rendezvous<S, E> {
    state: Mutex<State<S, E>>,
    has_changed: Condvar,
}

impl<S, E: Clone> Default for Rendezvous<S, E> {
    fn default() -> Self {
        let state = State { devices: 0, open: BTreeMap::new(), stuck: None };
        Rendezvous { state: state.into(), has_changed: Condvar::new() }
    }
}

impl<S, E: Clone> Rendezvous<S, E> {
    /// Comes before each run of a program, once the last has ended.
    pub fn begin(&self, devices: usize) {
        let mut state = self.state();
        (state.devices, state.stuck) = (devices, None);
    }

    /// A device has left the program, so the others would wait in vain.
    pub fn fail(&self, error: E) {
        self.give_up(&mut self.state(), Stuck::Failed(error));
    }

    /// Returns once all have come, and the last has called its `run` with what they brought.
    pub fn attend(
        &self,
        place: Place,
        (device, share): (usize, S),
        interrupt: &Interrupt,
        run: impl FnOnce(Vec<S>) -> Result<(), E>,
    ) -> Result<(), Stuck<E>> {
        let mut state = self.state();
        let (shares, ending) = state.open.entry(place).or_default();
        shares.insert(device, share);
        let ending = Arc::clone(ending);
        if shares.len() == place.devices {
            let shares = state.open.remove(&place).into_iter().flat_map(|it| it.0.into_values());
            drop(state);
            let result = run(shares.collect()).map_err(Stuck::Failed);
            state = self.state();
            ending.get_or_init(|| result);
            self.has_changed.notify_all();
        } else if let Some(stuck) = state.stuck.clone().or_else(|| state.deadlock()) {
            self.give_up(&mut state, stuck);
        }
        // A kernel that has started is awaited whatever happens, since it uses our buffers.
        loop {
            if interrupt.is_requested() {
                self.give_up(&mut state, Stuck::Interrupted);
            }
            if let Some(result) = ending.get() {
                return result.clone();
            }
            let woken = self.has_changed.wait_timeout(state, POLL);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn state(&self) -> MutexGuard<'_, State<S, E>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The first reason stands, for those that wait now and for those that come later.
    fn give_up(&self, state: &mut State<S, E>, reason: Stuck<E>) {
        let reason = state.stuck.get_or_insert(reason);
        for (_, ending) in std::mem::take(&mut state.open).into_values() {
            ending.get_or_init(|| Err(reason.clone()));
            self.has_changed.notify_all();
        }
    }
}

impl<S, E> State<S, E> {
    fn deadlock(&self) -> Option<Stuck<E>> {
        let places = self.open.iter().map(|(&place, it)| (place, it.0.keys().copied().collect()));
        let mut places: Vec<(Place, Vec<usize>)> = places.collect();
        places.sort_by_key(|it| it.1.first().copied());
        let waiting: std::collections::BTreeSet<_> = places.iter().flat_map(|it| &it.1).collect();
        (waiting.len() == self.devices).then_some(Stuck::Deadlock(places))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each device goes to its place. The one that runs fails with all that was brought.
    fn ends(places: [(u64, usize); 3]) -> [Result<(), Stuck<Vec<usize>>>; 3] {
        let (rendezvous, mut device) = (&Rendezvous::default(), 0..);
        rendezvous.begin(3);
        std::thread::scope(|scope| {
            let threads = places.map(|(number, devices)| {
                let (place, own) = (Place { number, devices }, device.next().unwrap());
                scope
                    .spawn(move || rendezvous.attend(place, (own, own), &Interrupt::default(), Err))
            });
            threads.map(|thread| thread.join().unwrap())
        })
    }

    #[test]
    fn all_get_the_result_of_one_run() {
        assert_eq!(ends([(7, 3); 3]).to_vec(), vec![Err(Stuck::Failed(vec![0, 1, 2])); 3]);
    }

    #[test]
    fn devices_at_different_places_are_deadlocked() {
        let place = |number| Place { number, devices: 3 };
        let expected = Stuck::Deadlock(vec![(place(7), vec![0, 2]), (place(1), vec![1])]);
        assert_eq!(ends([(7, 3), (1, 3), (7, 3)]).to_vec(), vec![Err(expected); 3]);
    }
}
