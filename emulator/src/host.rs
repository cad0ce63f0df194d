//! The machine that the emulator runs on.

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
