//! The memories that an instruction's state space lets an address point into (5.1, 6.4.1.1).

use std::fmt;

/// A set of memories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window(u8);

impl Window {
    pub const GLOBAL: Window = Window(1);
    pub const CONSTANT: Window = Window(2);
    pub const PARAMETERS: Window = Window(4);
    /// `.shared::cta`, which a plain `.shared` means too.
    pub const OWN_SHARED: Window = Window(8);
    pub const PEER_SHARED: Window = Window(16);
    pub const LOCAL: Window = Window(32);

    pub const ANY: Window = Window(63);
    /// `.shared::cluster`
    pub const CLUSTER: Window = Window::OWN_SHARED.or(Window::PEER_SHARED);
    /// Where a copy may find its tensor map (9.7.9.25.5.2).
    pub const TENSOR_MAP: Window = Window::GLOBAL.or(Window::CONSTANT).or(Window::PARAMETERS);

    pub const fn or(self, other: Window) -> Window {
        Window(self.0 | other.0)
    }

    pub const fn without(self, other: Window) -> Window {
        Window(self.0 & !other.0)
    }

    #[inline(always)]
    pub const fn contains(self, other: Window) -> bool {
        self.0 & other.0 == other.0
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut rest, mut names) = (*self, Vec::new());
        for (part, name) in [
            (Window::GLOBAL, "global memory"),
            (Window::CONSTANT, "constant memory"),
            (Window::PARAMETERS, "the kernel's parameters"),
            (Window::CLUSTER, "shared memory"),
            (Window::OWN_SHARED, "the block's own shared memory"),
            (Window::PEER_SHARED, "another block's shared memory"),
            (Window::LOCAL, "local memory"),
        ] {
            if rest.contains(part) {
                rest = rest.without(part);
                names.push(name);
            }
        }
        f.write_str(&names.join(" or "))
    }
}
