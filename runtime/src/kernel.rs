//! From a launch to its outputs.

use std::sync::Arc;

use tilesim_emulator::{Actor, Fault, Kind, has_room};
use tilesim_frontend::gpu::PtxModule;
use tilesim_frontend::tpu::Refusal;
use tilesim_isa::Target;

use crate::{
    Array, Buffers, Chip, Error, Launch, Options, Report, StandIn, Unsupported, schedules,
};

/// The most devices that can run one launch together.
const MAX_DEVICES: usize = 64;
/// What reading and lowering MLIR takes, for each byte of its text.
const BYTES_FOR_MLIR: u64 = 32;

/// A lowered launch, which can run any number of times, from any thread.
#[derive(Debug)]
pub struct Kernel {
    launch: Arc<Launch>,
    program: Program,
    refusals: Vec<Refusal>,
    stand_ins: Vec<StandIn>,
}

#[derive(Debug)]
enum Program {
    /// One for each device.
    Gpu(Vec<tilesim_isa::gpu::Program>),
    Tpu(Box<tilesim_isa::tpu::Program>, &'static tilesim_isa::target::Tpu),
}

impl Kernel {
    /// Parses the launch's module and turns it into a program for its target. Nothing runs yet.
    pub fn lower(launch: Launch) -> Result<Kernel, Error> {
        check_aliases(&launch)?;
        check_devices(&launch)?;
        let (program, refusals) = match (launch.target.chip, &launch.ptx) {
            (_, Some(call)) => {
                let module = read_ptx(&launch.module, call.file(), launch.target)?;
                (Program::Gpu(vec![module.bind(&launch, call)?.program]), Vec::new())
            }
            _ if !has_room(BYTES_FOR_MLIR * launch.module.len() as u64) => {
                let what = "a module of this size in the memory that this process has left".into();
                return Err(Error::Unsupported(Unsupported { what, site: launch.call_site }));
            }
            (Chip::Gpu(chip), _) => {
                (Program::Gpu(tilesim_frontend::gpu::lower(&launch, chip)?), Vec::new())
            }
            (Chip::Tpu(chip), _) => {
                let (program, refusals) = tilesim_frontend::tpu::lower(&launch, chip)?;
                (Program::Tpu(program.into(), chip), refusals)
            }
        };
        let stand_ins = match &program {
            Program::Gpu(programs) => StandIn::all_of(&programs[0].stand_ins, &programs[0].sites),
            Program::Tpu(program, _) => StandIn::all_of(&program.body.stand_ins, &program.sites),
        };
        Ok(Kernel { launch: launch.into(), program, refusals, stand_ins })
    }

    /// Reports what the chip's compiler would refuse. [`Kernel::run`] starts with this.
    pub fn check(&self, options: &Options, report: &mut Report) -> Result<(), Error> {
        for Refusal { site, is_over_capacity, message, buffer, notes, help } in &self.refusals {
            let kind =
                if *is_over_capacity { Kind::ResourceLimit } else { Kind::IllegalInstruction };
            let mut fault = notes.iter().fold(Fault::new(kind, message), Fault::with_note);
            if !is_over_capacity {
                let target = self.launch.target;
                fault =
                    fault.with_note(format!("the compiler for {target} would refuse this kernel"));
            }
            let fault = buffer.iter().fold(fault, |fault, name| fault.in_buffer(name, None));
            tilesim_emulator::report_at_launch(fault.with_help(help), site, options, report)?;
        }
        Ok(())
    }

    /// What it was lowered from.
    pub fn launch(&self) -> &Launch {
        &self.launch
    }

    pub(crate) fn shared_launch(&self) -> &Arc<Launch> {
        &self.launch
    }

    pub(crate) fn tpu_program(&self) -> Option<&tilesim_isa::tpu::Program> {
        match &self.program {
            Program::Gpu(_) => None,
            Program::Tpu(program, _) => Some(program),
        }
    }

    pub(crate) fn sites(&self) -> &tilesim_isa::Sites {
        match &self.program {
            Program::Gpu(programs) => &programs[0].sites,
            Program::Tpu(program, _) => &program.sites,
        }
    }

    /// Runs the kernel. `report` is filled in even if the run ends early. It has a verdict if the
    /// kernel ran to its end, even if [`Options::schedules`] or [`Options::require`] then fails.
    ///
    /// If [`Launch::devices`] run it together, `buffers` has the inputs of one device after the
    /// other, in the mesh's row-major order, and likewise the outputs.
    pub fn run(
        &self,
        buffers: Buffers,
        options: &Options,
        report: &mut Report,
    ) -> Result<(), Error> {
        self.run_from(None, buffers, options, report)
    }

    fn run_from(
        &self,
        device: Option<usize>,
        mut buffers: Buffers,
        options: &Options,
        report: &mut Report,
    ) -> Result<(), Error> {
        report.verdict = None;
        let Launch { inputs, outputs, .. } = &*self.launch;
        let is_aliased = |input| self.launch.alias_of(input).is_some();
        let devices = self.launch.devices();
        check_sizes("input", inputs, devices, &buffers.inputs, is_aliased)?;
        check_sizes("output", outputs, devices, &buffers.outputs, |_| false)?;
        let mut initial = Vec::new();
        if options.schedules > 0 {
            let [_, outputs] = defined(&self.launch, &buffers);
            schedules::need_room(&self.launch, outputs.iter().map(|it| it.len()).sum())?;
            initial.extend(outputs.into_iter().map(<[u8]>::to_vec));
        }
        let outputs = buffers.outputs.iter_mut().map(|bytes| &mut **bytes).collect();
        self.run_once(
            device,
            Buffers { inputs: buffers.inputs.clone(), outputs },
            options,
            report,
        )?;
        report.verdict.iter_mut().for_each(|it| it.stand_ins.clone_from(&self.stand_ins));
        schedules::judge(&self.launch, options, report, |options, report| {
            let run = |buffers: Buffers| self.run_once(device, buffers, options, report);
            schedules::rerun_on_copies(&self.launch, &buffers, &initial, run)
        })
    }

    fn run_once(
        &self,
        device: Option<usize>,
        buffers: Buffers,
        options: &Options,
        report: &mut Report,
    ) -> Result<(), Error> {
        let (Launch { mesh, call_site, .. }, devices) = (&*self.launch, self.launch.devices());
        self.check(options, report)?;
        match &self.program {
            Program::Gpu(programs) => {
                Ok(tilesim_emulator::gpu::run(programs, buffers, options, report)?)
            }
            Program::Tpu(program, chip) => {
                let is_one_of_several = devices == 1 && mesh.iter().any(|axis| axis.size > 1);
                if is_one_of_several && device.is_none() && program.asks_for_its_device() {
                    let what = "a kernel that asks for its device under a `shard_map` over only some of the mesh's axes";
                    return Err(Error::Unsupported(Unsupported {
                        what: what.into(),
                        site: call_site.clone(),
                    }));
                }
                let first = device.map_or(0, |device| device.min(i32::MAX as usize) as u32);
                let devices = first..first + devices as u32;
                Ok(tilesim_emulator::tpu::run(program, chip, devices, buffers, options, report)?)
            }
        }
    }

    /// As [`Kernel::run`], on one of several devices that each run the launch on their own.
    /// Findings name that device.
    pub fn run_on(
        &self,
        device: usize,
        buffers: Buffers,
        options: &Options,
        report: &mut Report,
    ) -> Result<(), Error> {
        let mut result = self.run_from(Some(device), buffers, options, report);
        report.findings.iter_mut().for_each(|finding| finding.place_on(device));
        if let Err(Error::Finding(finding)) = &mut result {
            finding.place_on(device);
        }
        result
    }

    /// The deadlock of a launch that only the `present` ones of its devices ever reach.
    #[doc(hidden)]
    pub fn absence(&self, present: &[usize]) -> Error {
        let Launch { name, call_site, .. } = &*self.launch;
        let absent = (0..self.launch.devices()).filter(|device| !present.contains(device));
        let absent: Vec<usize> = absent.collect();
        let message =
            format!("devices {present:?} wait for ever for {absent:?} to launch `{name}`");
        Fault::new(Kind::Deadlock, message)
            .with_note("a kernel that communicates starts only once every device has launched it")
            .with_help("launch it on all devices of the mesh, and choose what each does inside it")
            .at(call_site, Actor::Launch)
            .into()
    }
}

/// The inputs, and the outputs in which a kernel finds something.
pub(crate) fn defined<'b>(launch: &Launch, buffers: &'b Buffers) -> [Vec<&'b [u8]>; 2] {
    let numbers = (0..launch.outputs.len()).cycle();
    let outputs = buffers.outputs.iter().zip(numbers);
    let outputs = outputs.map(|(bytes, at)| if launch.starts_defined(at) { &**bytes } else { &[] });
    [buffers.inputs.clone(), outputs.collect()]
}

pub(crate) fn read_ptx(text: &str, file: &str, target: Target) -> Result<PtxModule, Error> {
    match target.chip {
        Chip::Gpu(chip) => Ok(PtxModule::read(text, file, chip, has_room)?),
        Chip::Tpu(_) => Err(Error::Invalid(format!("PTX runs on a GPU, and {target} is not one"))),
    }
}

fn check_devices(launch: &Launch) -> Result<(), Error> {
    let what = match launch.devices() {
        0 => return Err(Error::Invalid("the mesh has no devices".to_owned())),
        1..=MAX_DEVICES => return Ok(()),
        count => format!("a kernel that communicates across {count} devices"),
    };
    Err(Error::Unsupported(Unsupported { what, site: launch.call_site.clone() }))
}

fn check_aliases(launch: &Launch) -> Result<(), Error> {
    let bytes = |array: &Array| array.dtype.bytes(&array.shape);
    for (at, &(input, output)) in launch.aliases.iter().enumerate() {
        let repeated = launch.aliases[..at].iter().any(|pair| pair.0 == input || pair.1 == output);
        let arrays = launch.inputs.get(input).zip(launch.outputs.get(output));
        if repeated || arrays.is_none_or(|(input, output)| bytes(input) != bytes(output)) {
            return Err(Error::Invalid(format!(
                "input {input} cannot be aliased to output {output}: \
                 both must exist, be equally large, and have no other alias"
            )));
        }
    }
    Ok(())
}

fn check_sizes(
    role: &str,
    arrays: &[Array],
    devices: usize,
    buffers: &[impl AsRef<[u8]>],
    is_unused: impl Fn(usize) -> bool,
) -> Result<(), Error> {
    if devices * arrays.len() != buffers.len() {
        let (expected, given) = (devices * arrays.len(), buffers.len());
        return Err(Error::Invalid(format!("the kernel has {expected} {role}s, but got {given}")));
    }
    let arrays = arrays.iter().enumerate().cycle();
    for ((index, Array { dtype, shape, .. }), buffer) in arrays.zip(buffers) {
        let given = buffer.as_ref().len() as u64;
        if dtype.bytes(shape) != Some(given) && !is_unused(index) {
            return Err(Error::Invalid(format!(
                "{role} {index} is {dtype}{shape:?}, which does not fit its buffer of {given} bytes"
            )));
        }
    }
    Ok(())
}
