//! Hands the turns of some clusters to the launch: their writes, their accesses and their findings.
//!
//! The result is that of one cluster after the other. But bytes and accesses are split by address, so
//! all threads work on them, and only what is reported goes in order.

use super::Scheduler;
use crate::Stop;

impl Scheduler<'_, '_> {
    /// Publishes the latest turns at `places`, up to the first that has failed.
    pub(super) fn publish(&mut self, places: &[usize]) -> Result<(), Stop> {
        let failure = places.iter().position(|&place| self.residents[place].last_turn.is_err());
        let places = &places[..failure.map_or(places.len(), |position| position + 1)];
        let (mut writes, logs): (Vec<_>, Vec<_>) =
            places.iter().map(|&place| self.residents[place].take_accesses()).unzip();
        self.global.publish(&mut writes);
        let races = self.races.as_mut().expect("no cluster runs");
        races.publish(&logs, &writes);
        self.global.recycle(writes);
        *self.breaches = races.dealings.breaches(self.global.rewritten());
        if *self.breaches != 0 {
            return Err(Stop::Interrupted);
        }
        for (turn, &place) in places.iter().enumerate() {
            races.reveal(turn);
            self.residents[place].report(races, self.report)?;
        }
        let last = places.last().map(|&place| &self.residents[place]);
        last.map_or(Ok(()), |resident| self.usage.count_launch(races, resident))
    }
}
