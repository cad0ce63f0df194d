//! The machine that the emulator runs on.

use rayon::prelude::*;

/// Whether so many bytes can be had at once. An ordinary allocation that fails ends the process, so
/// whatever an input can make large is asked about first.
pub fn has_room(bytes: u64) -> bool {
    const ALWAYS: u64 = 64 << 20;
    let reserves = |bytes| {
        let mut room = Vec::<u8>::new();
        let is_reserved = room.try_reserve_exact(bytes).is_ok();
        std::hint::black_box(room);
        is_reserved
    };
    bytes <= ALWAYS || usize::try_from(bytes).is_ok_and(reserves)
}

/// `what` needs the bytes.
pub(crate) fn require_room(bytes: u64, what: &str) -> Result<(), crate::Fault> {
    let refusal = || format!("{what} of {bytes} bytes in the memory that this process has left");
    if has_room(bytes) { Ok(()) } else { Err(crate::Fault::unsupported(refusal())) }
}

/// Uses the other threads only if there are any, and the work `is_large`.
pub(crate) fn for_each_on_threads<T: Send>(
    items: &mut [T],
    is_large: bool,
    work: impl Fn(&mut T) + Send + Sync,
) {
    match is_large && rayon::current_num_threads() > 1 {
        true => items.par_iter_mut().for_each(work),
        false => items.iter_mut().for_each(work),
    }
}
