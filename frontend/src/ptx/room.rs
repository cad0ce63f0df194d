//! Asks the process for the memory that a syntax tree takes, a piece of the text at a time.

use crate::HasRoom;

/// The cause of the error with which parsing then ends.
pub const NO_ROOM: &str = "a module of this size in the memory that this process has left";
const PIECE_BYTES: usize = 1 << 20;

/// What the tree can take for a statement, an operand or a letter, as its lists grow.
pub(super) fn cost(text: &[u8]) -> u64 {
    let of_letter = |letter: &u8| match letter {
        b';' | b':' | b'{' | b'[' | b'\n' => 256,
        b',' | b'+' | b'|' | b'!' => 128,
        _ => 1,
    };
    text.iter().map(of_letter).sum()
}

pub(super) struct Room {
    has_room: HasRoom,
    /// The text up to here has been asked for.
    end: usize,
    /// What has been asked for and is still held. A list that long may double.
    pub held: u64,
}

impl Room {
    pub fn new(start: usize, has_room: HasRoom) -> Room {
        Room { has_room, end: start, held: 0 }
    }

    /// `None` if there is no room to go on from `offset`.
    #[inline]
    pub fn reach(&mut self, text: &str, offset: usize) -> Option<()> {
        if offset < self.end {
            return Some(());
        }
        self.end = text.len().min(offset + PIECE_BYTES);
        let piece = cost(&text.as_bytes()[offset..self.end]);
        self.held += piece;
        (self.has_room)(2 * piece + self.held / 4).then_some(())
    }
}
