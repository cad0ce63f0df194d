//! The images, kernels and variables that a program has registered, and their loading on a GPU.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

use tilesim_runtime::context::{Answer, Code, Function};
use tilesim_runtime::{Error, Module};

use crate::boundary::Api;
use crate::session::lock;
use crate::{assembler, fatbin, names};

pub static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

pub enum Image {
    /// The address of a wrapper in the program, which stays until it is unregistered.
    Embedded(usize),
    /// The bytes of each object.
    Copied(Vec<Vec<u8>>),
}

/// An image, and a symbol in it.
pub type Symbol = (usize, String);

/// Kernels and variables go by their addresses in the host's code.
#[derive(Default)]
pub struct Registry {
    pub images: HashMap<usize, Image>,
    pub kernels: HashMap<usize, Symbol>,
    pub variables: HashMap<usize, Symbol>,
    /// By where the host keeps its pointer to each.
    pub managed: HashMap<usize, Symbol>,
    handles: usize,
}

impl Registry {
    /// It is odd, and so no function's address.
    pub fn new_handle(&mut self) -> usize {
        self.handles += 2;
        self.handles + 1
    }

    pub fn add(&mut self, image: Image) -> usize {
        let handle = self.new_handle();
        self.images.insert(handle, image);
        handle
    }

    pub fn remove(&mut self, image: usize) -> bool {
        for symbols in [&mut self.kernels, &mut self.variables, &mut self.managed] {
            symbols.retain(|_, symbol| symbol.0 != image);
        }
        self.images.remove(&image).is_some()
    }

    fn objects(&self, image: usize) -> Vec<&[u8]> {
        match self.images.get(&image) {
            // SAFETY: `nvcc`'s code has registered the wrapper, and cannot unregister it while this is borrowed.
            Some(&Image::Embedded(address)) => unsafe {
                fatbin::objects(std::ptr::with_exposed_provenance(address))
            },
            Some(Image::Copied(objects)) => objects.iter().map(Vec::as_slice).collect(),
            None => Vec::new(),
        }
    }
}

enum Refusal {
    /// The targets for which there is PTX.
    NoPtx(Vec<String>),
    /// Each GPU has its own copy of a module's variables.
    Managed,
    Error(Error),
}

impl Api {
    fn load(&self, image: usize) -> Result<Vec<Arc<Module>>, Refusal> {
        let (session, gpu) = (&self.session, self.gpu());
        let mut loaded = lock(&session.loaded);
        if let Some(modules) = loaded.modules.get(&(image, gpu)) {
            return Ok(modules.clone());
        }
        let (registry, mut modules, mut targets) = (lock(&REGISTRY), Vec::new(), Vec::new());
        let is_elsewhere =
            (0..session.gpus).any(|other| loaded.modules.contains_key(&(image, other)));
        if is_elsewhere && registry.managed.values().any(|symbol| symbol.0 == image) {
            return Err(Refusal::Managed);
        }
        for all in registry.objects(image).into_iter().map(fatbin::modules) {
            targets.extend(all.iter().map(|module| module.0.to_string()));
            if let Some(text) = fatbin::best(&all, session.chip.architecture()) {
                let module = Module::load(text, "<the program's PTX>", session.target);
                modules.push(Arc::new(module.map_err(Refusal::Error)?));
            }
        }
        if modules.is_empty() {
            return Err(Refusal::NoPtx(targets));
        }
        _ = self.state(|state| {
            modules.iter().for_each(|module| state.add_variables(module, gpu));
            Ok(())
        });
        loaded.modules.insert((image, gpu), modules.clone());
        Ok(modules)
    }

    pub fn modules(&self, image: usize) -> Answer<Vec<Arc<Module>>> {
        self.load(image).map_err(|refusal| match refusal {
            Refusal::Error(error) => self.fail(error),
            Refusal::Managed => {
                let what = "the kernels of a file with `__managed__` variables on a second GPU";
                self.lacks::<()>(what).err().unwrap_or(Code::NotSupported)
            }
            Refusal::NoPtx(targets) => {
                let (target, number) = (self.session.target, self.session.chip.architecture().to_string());
                let number = number.trim_start_matches("sm_");
                let cause = match &targets[..] {
                    [] => "the program's kernels have no readable PTX, and tilesim runs no machine code".into(),
                    _ => format!("the program's PTX is for {}, which {target} does not run", targets.join(" and ")),
                };
                self.fail(Error::Invalid(format!(
                    "{cause}. Rebuild it with `tilesim nvcc --target {target}`, or give nvcc \
                     `-cudart shared --no-compress -lineinfo -gencode arch=compute_{number},code=compute_{number}`"
                )));
                Code::NoKernelImageForDevice
            }
        })
    }

    pub fn kernel(&self, handle: usize) -> Answer<Arc<Function>> {
        let (session, gpu) = (&self.session, self.gpu());
        let registered = lock(&REGISTRY).kernels.get(&handle).cloned();
        let (image, symbol) = registered.ok_or(Code::InvalidDeviceFunction)?;
        if let Some(function) = lock(&session.loaded).functions.get(&(handle, image, gpu)) {
            return Ok(Arc::clone(function));
        }
        let name = names::demangled(&symbol);
        let Some(module) = self.modules(image)?.into_iter().find(|it| it.ptx().has_entry(&symbol))
        else {
            self.fail(Error::Invalid(format!("the program's PTX has no kernel `{name}`")));
            return Err(Code::InvalidDeviceFunction);
        };
        let (ptxas, text, entry) =
            (session.ptxas.clone(), Arc::clone(module.ptx().text()), symbol.clone());
        let architecture = session.chip.architecture();
        let assemble = Box::new(move || assembler::resources(&ptxas?, &text, &entry, architecture));
        let function = Function::new(module, [symbol, name], session.chip, assemble)
            .map_err(|it| self.fail(it))?;
        Ok(Arc::clone(
            lock(&session.loaded).functions.entry((handle, image, gpu)).or_insert(function.into()),
        ))
    }

    pub fn global(&self, (image, symbol): &Symbol) -> Answer<Range<u64>> {
        let modules = self.modules(*image)?;
        let mut variables = modules.iter().flat_map(|module| module.variables());
        let memory =
            variables.find(|it| it.0.symbol == *symbol).ok_or(Code::InvalidSymbol)?.1.range();
        Ok(memory.start as u64..memory.end as u64)
    }

    /// A managed variable has one address, on the host and on the GPU.
    pub fn variable(&self, address: usize) -> Answer<Range<u64>> {
        let registry = lock(&REGISTRY);
        let (symbol, managed) =
            (registry.variables.get(&address).cloned(), registry.managed.clone());
        drop(registry);
        if let Some(symbol) = symbol {
            return self.global(&symbol);
        }
        let mut all = managed.values().filter_map(|symbol| self.global(symbol).ok());
        all.find(|it| it.start == address as u64).ok_or(Code::InvalidSymbol)
    }
}
