//! A module that has been read, and binds launches to the entries that it has lowered.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::address::{AddressMap, GRID_WORKSPACE, global_base, static_base};
use tilesim_isa::gpu::{GlobalBuffer, Op, Program, Residency, Shape, Special};
use tilesim_isa::target::Gpu;
use tilesim_isa::{Producer, Site, Unsupported};

use super::globals::{Global, Globals};
use super::legality::Legality;
use super::sites::Locations;
use super::{lower_entry, parameters, producer, variables};
use crate::gpu::builder::PointerUse;
use crate::gpu::global_buffers;
use crate::ptx::{Module, NO_ROOM, SyntaxError, parse_module};
use crate::{Error, HasRoom, Launch, PtxCall};

/// Launches that differ only in their blocks or their shared memory could fill any amount.
const MAX_IDLE_ENTRIES: usize = 64;

#[derive(Debug)]
pub struct PtxModule {
    pub(super) syntax: Module,
    pub(super) file: String,
    pub(super) chip: &'static Gpu,
    pub(super) globals: Globals,
    /// For a launch that names none.
    pub(super) producer: Producer,
    pub(super) has_room: HasRoom,
    idle: Mutex<FxHashMap<Key, (Program, PointerUse)>>,
}

/// All that an entry's instructions depend on.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub entry: usize,
    pub block: [u32; 3],
    pub cluster: [u32; 3],
    pub shared_bytes: u32,
    /// The offsets of the parameters, and of the pointers among their bytes.
    pub offsets: Vec<u32>,
    pub pointers: Vec<u32>,
}

/// An entry, bound to one launch.
#[derive(Debug)]
pub struct Bound {
    pub program: Program,
    key: Key,
    uses: PointerUse,
}

impl Bound {
    /// Whether it may reach an array that none of its parameters points to.
    pub fn follows_pointers(&self) -> bool {
        self.uses.follows
    }
}

impl PtxModule {
    /// `file` is what findings call the module.
    pub fn read(
        text: &str,
        file: &str,
        chip: &'static Gpu,
        has_room: HasRoom,
    ) -> Result<PtxModule, Error> {
        let no_room = || Unsupported { what: NO_ROOM.into(), site: Site::new(file, 1) }.into();
        if !has_room(2 * text.len() as u64) {
            return Err(no_room());
        }
        let mut legality = Legality::default();
        let parsed = parse_module(text, has_room, &mut |module| legality.follow(module));
        let syntax = parsed.map_err(|error| match error {
            SyntaxError { cause, .. } if cause == NO_ROOM => no_room(),
            SyntaxError { line, column, cause } => {
                Error::Ptx { file: file.into(), line, column, cause }
            }
        })?;
        legality.verdict(&syntax, chip, &mut Locations::new(&syntax, file.into()))?;
        let (globals, idle) = (Globals::of(&syntax), Mutex::default());
        let producer = producer::presume(text, &syntax);
        Ok(PtxModule { syntax, file: file.into(), chip, globals, producer, has_room, idle })
    }

    pub fn text(&self) -> &Arc<str> {
        &self.syntax.text
    }

    pub fn variables(&self) -> &[Global] {
        &self.globals.list
    }

    /// Lowers the entry, unless a launch of the same form has been [released](Self::release).
    pub fn bind(&self, launch: &Launch, call: &PtxCall) -> Result<Bound, Error> {
        self.check(launch, call)?;
        let number = self.find_entry(&call.entry)?;
        let entry = &self.syntax.functions[number];
        let Shape { grid, cluster, block, shared_bytes } = parameters::shape(entry, call)?;
        let locations = Locations::new(&self.syntax, self.file.clone());
        let site = Some(launch.call_site.clone()).filter(Site::is_known);
        let site = site.unwrap_or_else(|| locations.in_module(entry.at));
        let mut buffers = global_buffers(launch);
        let pack = |bases: &[u64]| {
            let memory = parameters::Memory::new(
                &buffers,
                bases,
                self.variables().len(),
                self.chip.features,
            );
            parameters::pack(entry, call, memory, &locations, &site)
        };
        let mut packed = pack(&(0..buffers.len()).map(global_base).collect::<Vec<_>>())?;
        let (offsets, pointers) = (packed.offsets.clone(), packed.pointers.clone());
        let key = Key { entry: number, block, cluster, shared_bytes, offsets, pointers };
        let idle = self.idle.lock().ok().and_then(|mut idle| idle.remove(&key));
        let (mut program, uses) = idle.map_or_else(|| lower_entry(self, &key, &site), Ok)?;

        // Where the kernel cannot tell, each array keeps a region of its own, which no stray index
        // leaves. Only then is an overrun sure to be caught, whatever lies next to it on the host.
        let is_on_host = !call.addresses.is_empty()
            && (uses.exposes || buffers.len() > AddressMap::REGIONS_BELOW_HOST);
        if is_on_host {
            packed = pack(&call.addresses)?;
        }
        let mut map = AddressMap::numbering(if is_on_host { 0 } else { buffers.len() });
        let sizes = launch.outputs.iter().map(|it| it.dtype.bytes(&it.shape).unwrap_or(0));
        map.add_host_arrays(call.addresses.iter().copied().zip(sizes), is_on_host && !uses.follows);
        map.is_complete = call.complete;
        program.statics.clear();
        for (number, variable @ Global { array, bytes, initial, .. }) in
            self.variables().iter().enumerate()
        {
            let held = call.variables.get(number).copied();
            map.add_region(static_base(number), held.unwrap_or(buffers.len()));
            if variable.is_heap() {
                map.heap = Some(held.unwrap_or(buffers.len()));
            }
            if held.is_none() {
                let name = array.name.as_deref().unwrap_or_default();
                buffers.push(own_buffer(name, array.dtype.bits(), array.shape.clone()));
                program.statics.push(padded(initial, *bytes));
            }
        }
        for (number, &bytes) in (self.variables().len()..).zip(&packed.scratch) {
            map.add_region(static_base(number), buffers.len());
            buffers.push(own_buffer("the scratch memory", 8, vec![bytes]));
            program.statics.push(vec![0; bytes as usize]);
        }
        let mut ops = program.instructions.iter().map(|instruction| &instruction.op);
        if call.cooperative
            && ops.any(|op| matches!(op, Op::Special { which: Special::GridWorkspace { .. }, .. }))
        {
            // Its size, and then the word on which the blocks meet.
            map.add_region(GRID_WORKSPACE, buffers.len());
            buffers.push(own_buffer("the grid's workspace", 32, vec![2]));
            program.statics.push([8u32, 0].map(u32::to_le_bytes).concat());
        }
        (program.shape.grid, program.parameters) = (grid, packed.bytes);
        (program.global_buffers, program.address_map) = (buffers, map);
        program.sites[program.site] = site;
        program.residency =
            Residency { is_cooperative: call.cooperative, registers: call.registers };
        program.producer = launch.producer.or(call.producer).unwrap_or(self.producer);
        Ok(Bound { program, key, uses })
    }

    /// Keeps the entry's instructions for a later launch.
    pub fn release(&self, Bound { mut program, key, uses }: Bound) {
        program.statics.clear();
        if let Ok(mut idle) = self.idle.lock() {
            if idle.len() == MAX_IDLE_ENTRIES {
                idle.clear();
            }
            idle.insert(key, (program, uses));
        }
    }

    fn check(&self, launch: &Launch, call: &PtxCall) -> Result<(), Error> {
        call.check_version().map_err(Error::Call)?;
        let outputs = &launch.outputs;
        let holds = |(&output, variable): (&usize, &Global)| {
            let bytes = outputs.get(output).and_then(|it| it.dtype.bytes(&it.shape));
            bytes == Some(variable.bytes as u64)
        };
        let own = self.variables();
        let declared = own.iter().filter(|it| !it.is_heap()).count();
        let is_xlas = !launch.inputs.is_empty() || !launch.mesh.is_empty();
        let has_places = !call.addresses.is_empty() || !call.variables.is_empty();
        let cause = if is_xlas && !call.fresh_outputs {
            "a PTX launch has neither `inputs` nor a mesh"
        } else if call.fresh_outputs && (has_places || launch.communicates) {
            "a launch with `fresh_outputs` has no `addresses` or `variables`, and does not communicate"
        } else if call.registers.is_some_and(|it| !(1..=255).contains(&it)) {
            "`registers` must be from 1 to 255"
        } else if ![0, outputs.len()].contains(&call.addresses.len()) {
            "`addresses` must have one for each buffer"
        } else if call.addresses.iter().any(|it| it % 16 != 0 || it >> 56 != 0) {
            "`addresses` must be multiples of 16 below 2^56"
        } else if ![0, declared, own.len()].contains(&call.variables.len())
            || !call.variables.iter().zip(own).all(holds)
        {
            "`variables` must name a buffer of the right size for each variable of the module"
        } else {
            return Ok(());
        };
        Err(Error::Call(cause.into()))
    }

    /// By its own name, or by the plain name of the only C++ function that has it.
    pub(super) fn find_entry(&self, name: &str) -> Result<usize, Error> {
        let functions = &self.syntax.functions;
        let is_entry = |&at: &usize| functions[at].is_entry && functions[at].body.is_some();
        if let Some(found) = self.globals.functions.get(name).copied().filter(is_entry) {
            return Ok(found);
        }
        let entries = (0..functions.len()).filter(is_entry);
        let plain =
            entries.clone().filter(|&at| variables::plain_name(&functions[at].name) == name);
        match plain.collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            _ => {
                let names: Vec<_> = entries.map(|at| &functions[at].name).collect();
                let cause = format!("the module has no entry `{name}`; its entries are {names:?}");
                Err(Error::Call(cause))
            }
        }
    }
}

fn own_buffer(name: &str, element_bits: u32, shape: Vec<u64>) -> GlobalBuffer {
    GlobalBuffer { name: name.into(), element_bits, shape, starts_defined: true, unwritten: None }
}

fn padded(start: &[u8], bytes: usize) -> Vec<u8> {
    let mut whole = vec![0; bytes];
    whole[..start.len()].copy_from_slice(start);
    whole
}
