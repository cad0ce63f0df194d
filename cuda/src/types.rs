//! The C types that several families of functions share.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use tilesim_runtime::context::{Answer, Code};

/// Where a result goes.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    pub fn set(self, value: T) -> Answer {
        self.set_with(|| Ok(value))
    }

    /// Does not start `work` if there is no place for its result.
    pub fn set_with(self, work: impl FnOnce() -> Answer<T>) -> Answer {
        self.0.ok_or(Code::InvalidValue)?.write(work()?);
        Ok(())
    }

    /// For a result that the caller need not ask for.
    pub fn offer(self, value: T) {
        _ = self.set(value);
    }
}

/// The start of a list, whose length is another argument.
#[repr(transparent)]
pub struct List<T>(*mut T);

impl<T> Clone for List<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for List<T> {}

impl<T: Copy> List<T> {
    pub fn at(start: *mut T) -> List<T> {
        List(start)
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn read(self, count: usize) -> Answer<Vec<T>> {
        match count {
            0 => Ok(Vec::new()),
            _ if self.is_null() || count >> 32 != 0 => Err(Code::InvalidValue),
            // SAFETY: the caller has given this length for the list.
            _ => Ok((0..count).map(|at| unsafe { self.0.add(at).read_unaligned() }).collect()),
        }
    }

    /// The caller has said that there is room for as many, if there is a list at all.
    pub fn write(self, items: impl Iterator<Item = T>) {
        for (at, item) in items.enumerate().filter(|_| !self.is_null()) {
            // SAFETY: as above.
            unsafe { self.0.add(at).write_unaligned(item) }
        }
    }
}

/// A C string.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn read(&self) -> Answer<String> {
        if self.0.is_null() {
            return Err(Code::InvalidValue);
        }
        // SAFETY: the caller has passed a string, which ends with a zero.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Dim3(pub [u32; 3]);

/// A `cudaExtent` or a `cudaPos`: bytes along a row, rows and slices.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Extent(pub [usize; 3]);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PitchedPointer {
    pub address: u64,
    pub pitch: usize,
    pub width: usize,
    pub height: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

pub fn given<T>(argument: Option<T>) -> Answer<T> {
    argument.ok_or(Code::InvalidValue)
}

pub fn require(is_valid: bool) -> Answer {
    given(is_valid.then_some(()))
}
