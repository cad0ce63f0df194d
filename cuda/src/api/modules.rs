//! What `nvcc`'s own code calls before `main`, as `crt/host_runtime.h` declares it, and libraries of kernels.

use std::ffi::c_char;

use tilesim_runtime::context::{Answer, Code};

use crate::boundary::{Api, api, enter};
use crate::fatbin;
use crate::registry::{Image, REGISTRY};
use crate::session::lock;
use crate::types::{Out, Text, require};

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(wrapper: *const u8) -> usize {
    lock(&REGISTRY).add(Image::Embedded(wrapper.expose_provenance()))
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd(_: usize) {}

/// It comes at the program's exit, which is the last chance for what kernels have printed.
#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary(image: usize) {
    lock(&REGISTRY).remove(image);
    enter("exit", false, |api| {
        api.state(|state| {
            state.flush_prints();
            Ok(())
        })
    });
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFunction(image: usize, kernel: usize, _: usize, symbol: Text) {
    lock(&REGISTRY).kernels.extend(symbol.read().map(|symbol| (kernel, (image, symbol))));
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterVar(image: usize, variable: usize, _: usize, symbol: Text) {
    lock(&REGISTRY).variables.extend(symbol.read().map(|symbol| (variable, (image, symbol))));
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterManagedVar(image: usize, pointer: *mut u64, _: usize, symbol: Text) {
    lock(&REGISTRY)
        .managed
        .extend(symbol.read().map(|symbol| (pointer.expose_provenance(), (image, symbol))));
}

/// Comes before the host's first use of a managed variable.
#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule(image: usize) -> c_char {
    (enter("a managed variable", false, |api| place_managed(api, image)) == 0).into()
}

/// Tells the host's code where an image's managed variables are.
pub fn place_managed(api: &Api, image: usize) -> Answer {
    let managed = lock(&REGISTRY).managed.clone();
    for (pointer, symbol) in managed.into_iter().filter(|it| it.1.0 == image) {
        let address = api.global(&symbol)?.start;
        // SAFETY: `nvcc`'s code has registered this place for the variable's address.
        unsafe { std::ptr::with_exposed_provenance_mut::<u64>(pointer).write(address) };
    }
    Ok(())
}

fn load(api: &Api, library: Out<usize>, objects: Vec<Vec<u8>>) -> Answer {
    let image = lock(&REGISTRY).add(Image::Copied(objects));
    api.modules(image).and_then(|_| library.set(image))
}

fn global(api: &Api, address: Out<u64>, bytes: Out<u64>, library: usize, symbol: Text) -> Answer {
    check_library(library)?;
    let variable = api.global(&(library, symbol.read()?)).map_err(|_| Code::SymbolNotFound)?;
    address.offer(variable.start);
    bytes.offer(variable.end - variable.start);
    Ok(())
}

fn check_library(library: usize) -> Answer {
    lock(&REGISTRY).images.contains_key(&library).then_some(()).ok_or(Code::InvalidResourceHandle)
}

api!(
    /// Its options are for the compiler, and are not read.
    fn cudaLibraryLoadData(api: &Api, library: Out<usize>, image: *const u8) -> Answer {
        require(!image.is_null())?;
        // SAFETY: the program passes a fatbin, a cubin or PTX, and they are copied at once.
        load(api, library, unsafe { fatbin::objects(image) }.into_iter().map(Vec::from).collect())
    }

    fn cudaLibraryLoadFromFile(api: &Api, library: Out<usize>, path: Text) -> Answer {
        let path = Some(path.read()?).filter(|path| std::path::Path::new(path).is_file());
        load(
            api,
            library,
            vec![path.and_then(|path| std::fs::read(path).ok()).ok_or(Code::FileNotFound)?],
        )
    }

    fn cudaLibraryUnload(_: &Api, library: usize) -> Answer {
        require(lock(&REGISTRY).remove(library))
    }

    fn cudaLibraryGetKernel(api: &Api, kernel: Out<usize>, library: usize, symbol: Text) -> Answer {
        let symbol = (library, check_library(library).and(symbol.read())?);
        if !api.modules(library)?.iter().any(|module| module.ptx().has_entry(&symbol.1)) {
            return Err(Code::SymbolNotFound);
        }
        let mut registry = lock(&REGISTRY);
        let known = registry.kernels.iter().find(|it| *it.1 == symbol).map(|it| *it.0);
        let handle = known.unwrap_or_else(|| registry.new_handle());
        registry.kernels.insert(handle, symbol);
        kernel.set(handle)
    }

    fn cudaLibraryGetGlobal(
        api: &Api,
        address: Out<u64>,
        bytes: Out<u64>,
        library: usize,
        symbol: Text,
    ) -> Answer {
        global(api, address, bytes, library, symbol)
    }

    fn cudaLibraryGetManaged(
        api: &Api,
        address: Out<u64>,
        bytes: Out<u64>,
        library: usize,
        symbol: Text,
    ) -> Answer {
        global(api, address, bytes, library, symbol)
    }
);
