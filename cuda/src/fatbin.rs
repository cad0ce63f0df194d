//! Finds the PTX in what `nvcc` embeds. With `--no-compress` it lies there as text, so all that is
//! read of the container is its length.

use memchr::memmem;
use tilesim_isa::feature::Architecture;

/// `__fatBinC_Wrapper_t` of `fatbinary_section.h`.
#[repr(C)]
struct Wrapper {
    magic: u32,
    version: u32,
    data: *const u8,
    /// After `-rdc`, the containers of the objects that were linked. A null pointer ends them.
    linked: *const *const u8,
}

const WRAPPER_MAGIC: u32 = 0x4662_43b1;
const CONTAINER_MAGIC: u32 = 0xba55_ed50;
const LINKED_VERSION: u32 = 2;

/// The bytes of each object of an image: a wrapper, a container, or PTX as a C string.
///
/// # Safety
/// `image` must be one of those or a cubin, and stay for as long as the result is used.
pub unsafe fn objects<'i>(image: *const u8) -> Vec<&'i [u8]> {
    // SAFETY: each of them has four bytes that tell which it is, and then what is read of it here.
    unsafe {
        match image.cast::<u32>().read_unaligned() {
            WRAPPER_MAGIC => {
                let Wrapper { version, data, linked, .. } =
                    image.cast::<Wrapper>().read_unaligned();
                if version != LINKED_VERSION || linked.is_null() {
                    return objects(data);
                }
                let all = (0..).map(|at| linked.add(at).read()).take_while(|it| !it.is_null());
                all.flat_map(|container| objects(container)).collect()
            }
            CONTAINER_MAGIC => {
                let length = image.add(8).cast::<u64>().read_unaligned();
                vec![std::slice::from_raw_parts(image.add(16), length as usize)]
            }
            _ => vec![std::ffi::CStr::from_ptr(image.cast()).to_bytes()],
        }
    }
}

/// Each PTX module among some bytes, with its `.target`.
pub fn modules(bytes: &[u8]) -> Vec<(Architecture, &str)> {
    let (mut found, mut end) = (Vec::new(), 0);
    while let Some(at) = memmem::find(&bytes[end..], b".version").map(|at| end + at) {
        let start = memchr::memrchr(0, &bytes[..at]).map_or(0, |zero| zero + 1);
        end = memchr::memchr(0, &bytes[at..]).map_or(bytes.len(), |length| at + length);
        let Ok(text) = str::from_utf8(&bytes[start..end]) else { continue };
        let target = text.lines().find_map(|line| line.trim().strip_prefix(".target"));
        let name =
            target.and_then(|rest| rest.split([',', ' ', '\t']).find(|word| !word.is_empty()));
        found.extend(name.and_then(Architecture::named).map(|architecture| (architecture, text)));
    }
    found
}

/// The module that a driver would compile: the newest that runs on the chip.
pub fn best<'t>(modules: &[(Architecture, &'t str)], chip: Architecture) -> Option<&'t str> {
    let suitable = modules.iter().filter(|module| module.0.runs_on(chip));
    suitable.max_by_key(|module| (module.0.number, module.0.suffix as u8)).map(|module| module.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_module_that_the_chip_runs_is_taken() {
        let module = |target| format!("\0\u{1}\0\n.version 9.0\n.target {target}, debug\n\0");
        let bytes =
            ["sm_80", "sm_90a", "sm_90", "sm_100a"].map(module).concat() + ".version of nothing";
        let all = modules(bytes.as_bytes());
        let taken = |chip| {
            best(&all, Architecture::named(chip).unwrap())
                .map(|it| it.split_whitespace().nth(3).unwrap())
        };
        assert_eq!(all.len(), 4);
        assert_eq!(
            ["sm_90a", "sm_120a", "sm_75"].map(taken),
            [Some("sm_90a,"), Some("sm_90,"), None]
        );
    }
}
