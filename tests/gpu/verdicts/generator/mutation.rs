//! One small change to a program, which often breaks it.

use super::*;

impl Generator {
    pub(super) fn mutate(&mut self) {
        let length = self.program.steps.len();
        if length < 2 {
            return;
        }
        let at = self.below(length);
        let Step { threads, operation, .. } = self.program.steps[at];
        let keeps_load =
            |at: usize| self.program.steps.get(at).is_some_and(|it| it.operation == Keep);
        if keeps_load(at) {
            return;
        }
        let is_movable = !keeps_load(at + 1);
        match self.below(10) {
            0 | 1 => _ = self.program.steps.remove(at),
            2 if is_movable => {
                let (step, to) = (self.program.steps.remove(at), self.below(length));
                self.insert(to, vec![step]);
            }
            3 if is_movable => self.program.steps.insert(at, self.program.steps[at]),
            4 => {
                self.stray_access();
                let stray = self.program.steps.split_off(length);
                self.insert(at, stray);
            }
            5 if !operation.takes_whole_warp()
                || self.count_warps(threads) == threads.count_ones() as u8 =>
            {
                self.program.steps[at].guard = Some(self.test());
            }
            6 => {
                let threads = self.some_of(threads);
                let threads = self.widen(threads, Level::Warp);
                let guard = self.one_in(2).then(|| self.test());
                self.insert(at, vec![Step { threads, guard, operation: Exit }]);
            }
            _ => self.program.steps[at].operation = self.vary(operation, threads),
        }
    }

    /// Never between a load and the step that keeps its value.
    fn insert(&mut self, at: usize, steps: Vec<Step>) {
        let keeps = self.program.steps[at..].iter().take_while(|it| it.operation == Keep).count();
        self.program.steps.splice(at + keeps..at + keeps, steps);
    }

    fn vary(&mut self, operation: Operation, threads: Threads) -> Operation {
        match operation {
            Memory(old) => Memory(match (self.below(3), old.action) {
                (0, _) => Access { is_indexed: true, ..old },
                (1, _) => Access { word: self.old_word(threads), ..old },
                (_, Action::Store(_)) => Access { action: Action::Store(self.value()), ..old },
                (_, Action::Reduce(update, value)) => {
                    Access { action: Action::Atom(update, value), ..old }
                }
                _ => old,
            }),
            Poll(read, test, retry) => match self.below(5) {
                0 => {
                    self.push(threads, Keep);
                    Poll(read, test, Retry::Count)
                }
                1 => Poll(read, test, Retry::Store(self.word(threads))),
                2 => Memory(read),
                3 => {
                    let (update, value) =
                        self.pick(&[(Update::Exchange, 0), (Update::Swap(1), 0), (Update::Max, 1)]);
                    Poll(
                        Access { action: Action::Atom(update, Constant(value)), ..read },
                        test,
                        retry,
                    )
                }
                _ => Poll(read, self.test(), retry),
            },
            Named { id, warps: Some(warps), waits } => match self.below(3) {
                0 => Named { id: 3 - id, warps: Some(warps), waits },
                1 => Named { id, warps: Some(warps % 3 + 1), waits },
                _ => Named { id, warps: Some(warps), waits: !waits },
            },
            Arrive { mbarrier, count: 1, bytes } => {
                let (count, bytes) = self.pick(&[(2, 0), (1, STRIDE - bytes)]);
                Arrive { mbarrier, count, bytes }
            }
            Wait(mbarrier, phase) => match self.below(4) {
                0 => Wait(mbarrier, Phase::Parity((phase == Phase::Parity(0)).into())),
                1 => {
                    let count = &mut self.program.mbarriers[mbarrier].count;
                    *count = if *count > 1 { *count - 1 } else { 2 };
                    operation
                }
                _ => {
                    self.push(threads, Keep);
                    TestWait(mbarrier, phase)
                }
            },
            _ => operation,
        }
    }
}
