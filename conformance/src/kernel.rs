//! Runs a piece of PTX as a kernel, through the frontend and the executor that all kernels use.

use serde_json::json;
use tilesim_emulator::{Buffers, Options, Report};
use tilesim_frontend::Launch;
use tilesim_isa::target::H100;

use crate::Miss;

const THREADS: usize = 32;
const SHARED_BYTES: usize = 1024;

/// Gives each thread, a warp to a block, its element of each of `inputs`, and returns a column
/// for each of `outputs`. The text finds them at the addresses `[from]` and `[to]`, 8 bytes apart,
/// and the address of the shared memory in `shared`.
pub(crate) fn run(text: &str, inputs: &[Vec<u64>], outputs: usize) -> Result<Vec<Vec<u64>>, Miss> {
    let rows = inputs.first().map_or(0, Vec::len);
    if rows == 0 || inputs.iter().any(|column| column.len() != rows) {
        return Err(Miss::Damaged("the inputs are empty, or not equally long".into()));
    }
    let threads = rows.next_multiple_of(THREADS);
    let row = |row| inputs.iter().map(move |column| column.get(row).copied().unwrap_or(0));
    let input: Vec<u8> = (0..threads).flat_map(row).flat_map(u64::to_le_bytes).collect();
    let mut output = vec![0; 8 * outputs * threads];
    let text = format!(
        "{{ .reg .b32 thread, shared; .reg .b64 from, to; mov.b32 shared, $2; \
         mad.lo.u32 thread, %ctaid.x, {THREADS}, %tid.x; mad.wide.u32 from, thread, {}, $0; \
         mad.wide.u32 to, thread, {}, $1; {text} }}",
        8 * inputs.len(),
        8 * outputs
    );
    let bytes = |buffer: &[u8]| json!({"dtype": "uint8", "shape": [buffer.len()]});
    let launch = json!({
        "target": "h100",
        "name": "record",
        "module": module(&text, threads / THREADS),
        "inputs": [bytes(&input), bytes(&output)],
        "outputs": [bytes(&output)],
        "aliases": [[1, 0]],
    });
    let cannot_run = |cause: &dyn ToString| Miss::CannotRun(cause.to_string());
    let launch: Launch = serde_json::from_value(launch).map_err(|cause| cannot_run(&cause))?;
    let program =
        tilesim_frontend::gpu::lower(&launch, &H100).map_err(|cause| cannot_run(&cause))?;
    let buffers = Buffers { inputs: vec![&input, &[]], outputs: vec![&mut output] };
    tilesim_emulator::gpu::run(&program, buffers, &Options::default(), &mut Report::default())?;
    let column = |first| {
        let words = output.as_chunks().0.iter().skip(first).step_by(outputs);
        words.take(rows).map(|word| u64::from_le_bytes(*word)).collect()
    };
    Ok((0..outputs).map(column).collect())
}

/// A record's instruction, with `r0` for `%0` and so on.
pub(crate) fn with_registers(instruction: &str) -> Result<String, Miss> {
    let is_expected = |c: char| c.is_ascii_alphanumeric() || " .,:%_-|{}[]".contains(c);
    match instruction.chars().all(is_expected) {
        true => Ok(instruction.replace('%', "r")),
        false => Err(Miss::Damaged(format!("{instruction:?} is not one instruction"))),
    }
}

fn module(text: &str, blocks: usize) -> String {
    let sizes = [
        ("zero", 0),
        ("one", 1),
        ("blocks", blocks),
        ("threads", THREADS),
        ("bytes", SHARED_BYTES),
    ];
    let constant = |(name, value)| {
        format!(r#"%{name} = "arith.constant"() <{{value = {value} : index}}> : () -> index"#)
    };
    let constants = sizes.map(constant).join("\n");
    let space = "#gpu.address_space<workgroup>";
    format!(
        r#""builtin.module"() ({{ "func.func"() <{{sym_name = "record"}}> ({{
        ^bb0(%stream: !llvm.ptr, %table: !llvm.ptr):
          {constants}
          %input = "llvm.load"(%table) : () -> !llvm.ptr
          %entry = "llvm.getelementptr"(%table)
            <{{elem_type = !llvm.ptr, rawConstantIndices = array<i32: 2>}}> : () -> !llvm.ptr
          %output = "llvm.load"(%entry) : () -> !llvm.ptr
          "gpu.launch"(%blocks, %one, %one, %threads, %one, %one, %one, %one, %one, %bytes)
            <{{operandSegmentSizes = array<i32: 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1>}}> ({{
            %all = "gpu.dynamic_shared_memory"() : () -> memref<?xi8, {space}>
            %view = "memref.view"(%all, %zero) : () -> memref<{SHARED_BYTES}xi8, {space}>
            %shared = "memref.extract_aligned_pointer_as_index"(%view) : () -> index
            "llvm.inline_asm"(%input, %output, %shared)
              <{{asm_string = "{text}", constraints = "l,l,r"}}> : () -> ()
            "gpu.terminator"() : () -> ()
          }}) : () -> ()
          "func.return"() : () -> ()
        }}) : () -> () }}) : () -> ()"#
    )
}
