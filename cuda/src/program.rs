//! What ELF files import and export, such as what keeps a program from running on tilesim.

use std::collections::BTreeSet;
use std::path::Path;

use object::read::ReadCache;
use object::read::elf::{Dyn, ElfFile64};
use object::{Endianness, Object, ObjectSection, ObjectSymbol, elf};

use crate::api::driver::NAMES;
use crate::sites;

/// These run machine code, or talk to the driver themselves.
const LIBRARIES: [(&str, &str); 9] = [
    ("libcublas", "cuBLAS"),
    ("libcudnn", "cuDNN"),
    ("libcufft", "cuFFT"),
    ("libcurand", "cuRAND's host library"),
    ("libcusolver", "cuSOLVER"),
    ("libcusparse", "cuSPARSE"),
    ("libnccl", "NCCL"),
    ("libnpp", "NPP"),
    ("libnvshmem", "NVSHMEM"),
];

pub enum Obstacle {
    StaticRuntime,
    /// The file's name, such as `libcudart.so.12`.
    OtherRuntime(String),
    Library(&'static str),
    /// The functions of the driver that it imports, and tilesim lacks.
    Driver(Vec<String>),
}

/// `None` also if it is no ELF file, such as a script that starts the real program.
pub fn obstacle(path: &Path) -> Option<Obstacle> {
    let bytes = ReadCache::new(std::fs::File::open(path).ok()?);
    let file = ElfFile64::<Endianness, _>::parse(&bytes).ok()?;
    let (endian, sections) = (file.endian(), file.elf_section_table());
    let (entries, strings) =
        sections.dynamic(endian, &bytes).ok()?.unwrap_or((&[], object::SectionIndex(0)));
    let strings = sections.strings(endian, &bytes, strings).ok()?;
    let needed = entries.iter().filter(|entry| entry.tag32(endian) == Some(elf::DT_NEEDED));
    for name in needed
        .filter_map(|entry| strings.get(entry.val32(endian)?).ok())
        .map(String::from_utf8_lossy)
    {
        if let Some(library) = LIBRARIES.iter().find(|library| name.starts_with(library.0)) {
            return Some(Obstacle::Library(library.1));
        }
        if name.starts_with("libcudart.so.") && name != "libcudart.so.13" {
            return Some(Obstacle::OtherRuntime(name.into()));
        }
    }
    let imports =
        file.dynamic_symbols().filter(|it| it.is_undefined()).filter_map(|it| it.name().ok());
    let imports: Vec<&str> = imports.collect();
    let has_kernels = file.sections().any(|section| section.name() == Ok(".nvFatBinSegment"));
    if has_kernels && !imports.contains(&"__cudaRegisterFatBinary") {
        return Some(Obstacle::StaticRuntime);
    }
    let is_drivers =
        |name: &str| name.strip_prefix("cu").is_some_and(|it| it.starts_with(char::is_uppercase));
    let lacking = imports.into_iter().filter(|name| is_drivers(name) && !NAMES.contains(name));
    Some(Vec::from_iter(lacking.map(String::from)))
        .filter(|it| !it.is_empty())
        .map(Obstacle::Driver)
}

/// The CUDA functions of the library that this code is in.
pub fn exported_functions() -> Vec<String> {
    let read = || {
        let path = sites::library((exported_functions as fn() -> _) as usize)?.1;
        let bytes = ReadCache::new(std::fs::File::open(path).ok()?);
        let file = ElfFile64::<Endianness, _>::parse(&bytes).ok()?;
        let names =
            file.dynamic_symbols().filter(|it| !it.is_undefined()).filter_map(|it| it.name().ok());
        let names = names.filter(|name| name.trim_start_matches('_').starts_with("cu"));
        Some(Vec::from_iter(BTreeSet::from_iter(names.map(String::from))))
    };
    read().unwrap_or_default()
}
