//! A whole PTX kernel that was recorded on an H100: `NAME.json`, `NAME.ptx` and `NAME.npz`.

use std::fs;
use std::path::Path;

use tilesim_emulator::{Buffers, Options, Report, Stop, has_room};
use tilesim_frontend::gpu::PtxModule;
use tilesim_frontend::{Launch, PtxCall};
use tilesim_isa::decode_text;
use tilesim_isa::gpu::Program;
use tilesim_isa::target::H100;

use crate::records::Arrays;
use crate::{Miss, Outcome};

pub(crate) fn replay(path: &Path) -> Outcome {
    let damaged = |cause: &dyn ToString| Miss::Damaged(cause.to_string());
    let text = |extension| {
        let bytes = fs::read(path.with_extension(extension));
        bytes.map(|bytes| decode_text(&bytes)).map_err(|it| damaged(&it))
    };
    let call: PtxCall = serde_json::from_str(&text("json")?).map_err(|it| damaged(&it))?;
    let launch = of(text("ptx")?, &call);
    let mut arrays = Arrays::open(&path.with_extension("npz")).map_err(|it| damaged(&it))?;
    let (mut buffers, mut expected) = (Vec::new(), Vec::new());
    for array in &launch.outputs {
        let name = array.name.as_deref().unwrap_or_default();
        let mut bytes = |name: &str| {
            arrays.get(name).map(|it| it.bytes(&[]).to_vec()).map_err(|it| damaged(&it))
        };
        let before = bytes(name)?;
        if array.dtype.bytes(&array.shape) != Some(before.len() as u64) {
            return Err(damaged(&format!("`{name}` does not have the bytes of its shape")));
        }
        // Only a buffer that changed is there twice.
        expected.push((name, bytes(&format!("{name}_after")).unwrap_or_else(|_| before.clone())));
        buffers.push(before);
    }
    run(lower(&launch, &call)?, &mut buffers, &mut Report::default())?;
    match expected.iter().zip(&buffers).find(|(expected, actual)| expected.1 != **actual) {
        None => Ok(()),
        Some(((name, expected), actual)) => {
            let differing = expected.iter().zip(actual).filter(|(a, b)| a != b).count();
            Err(Miss::Differs(format!(
                "{differing} of the {} bytes of `{name}` differ",
                actual.len()
            )))
        }
    }
}

pub(crate) fn of(module: String, call: &PtxCall) -> Launch {
    Launch::of_ptx("h100".parse().expect("it is a target"), module, call.clone())
}

pub(crate) fn lower(launch: &Launch, call: &PtxCall) -> Result<Program, Miss> {
    let bound = PtxModule::read(&launch.module, call.file(), &H100, has_room)
        .and_then(|module| module.bind(launch, call));
    bound.map(|it| it.program).map_err(|it| Miss::CannotRun(it.to_string()))
}

pub(crate) fn run(
    program: Program,
    buffers: &mut [Vec<u8>],
    report: &mut Report,
) -> Result<(), Stop> {
    let outputs = buffers.iter_mut().map(Vec::as_mut_slice).collect();
    let lent = Buffers { inputs: Vec::new(), outputs };
    tilesim_emulator::gpu::run(&[program], lent, &Options::default(), report)
}
