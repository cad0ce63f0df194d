//! What one run wrote to memory that it was lent, so that it can be taken back and made again.

use tilesim_emulator::gpu::{Journal, Lent};

pub(crate) struct Writes<'j> {
    pub journal: &'j Journal,
    /// What the run left at each of the journal's changes, one after the other.
    new: Vec<u8>,
}

impl<'j> Writes<'j> {
    pub fn size(journal: &Journal) -> usize {
        journal.changes().map(|change| change.2.len()).sum()
    }

    /// `buffers` are as the run left them.
    pub fn of(journal: &'j Journal, buffers: &[Lent]) -> Writes<'j> {
        let mut new = Vec::with_capacity(Writes::size(journal));
        for (buffer, offset, old) in journal.changes() {
            new.extend_from_slice(&buffers[buffer].bytes()[offset..][..old.len()]);
        }
        Writes { journal, new }
    }

    fn each(&self) -> impl Iterator<Item = (usize, usize, &[u8])> {
        self.journal.changes().scan(0, |end, (buffer, offset, old)| {
            *end += old.len();
            Some((buffer, offset, &self.new[*end - old.len()..*end]))
        })
    }

    pub fn redo(&self, buffers: &mut [Lent]) {
        self.each().for_each(|(buffer, offset, new)| buffers[buffer].put(offset, new));
    }

    /// The buffer and the offset of the first byte that the run wrote, and that now holds something else.
    pub fn first_mismatch(
        &self,
        buffers: &[Lent],
        ignored: Option<usize>,
    ) -> Option<(usize, usize)> {
        let mismatches =
            self.each().filter(|it| Some(it.0) != ignored).filter_map(|(buffer, offset, new)| {
                let now = &buffers[buffer].bytes()[offset..];
                Some((buffer, offset + new.iter().zip(now).position(|(new, now)| new != now)?))
            });
        mismatches.min()
    }
}
