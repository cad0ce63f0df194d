use serde_json::json;
use tilesim_isa::target::Chip;
use tilesim_isa::tpu::Op;

use super::*;

const TILE: &str = "vector<8x128xf32>";
const VMEM: &str = "memref<8x128xf32, #tpu.memory_space<vmem>>";

/// Lowers a kernel that stores `%y`, which `body` computes from the loaded `%x`.
fn lower_body(body: &str) -> Result<Program, Error> {
    let module = format!(
        r#""builtin.module"() ({{
          "func.func"() <{{sym_name = "kernel"}}> ({{
          ^bb0(%in: {VMEM}, %out: {VMEM}):
            %0 = "arith.constant"() <{{value = 0 : index}}> : () -> index
            %x = "vector.load"(%in, %0, %0) : ({VMEM}, index, index) -> {TILE}
            {body}
            %old = "vector.load"(%out, %0, %0) : ({VMEM}, index, index) -> {TILE}
            "vector.store"(%y, %out, %0, %0) : ({TILE}, {VMEM}, index, index) -> ()
            "func.return"() : () -> ()
          }}) {{dimension_semantics = []}} : () -> ()
        }}) : () -> ()"#
    );
    let arrays = json!([{"dtype": "f32", "shape": [8, 128]}]);
    let launch = json!({
        "target": "tpu-v5e", "name": "kernel", "module": module, "inputs": arrays, "outputs": arrays
    });
    let launch: Launch = serde_json::from_value(launch).unwrap();
    let Chip::Tpu(chip) = launch.target.chip else { unreachable!() };
    Ok(lower(&launch, chip)?.0)
}

#[test]
fn a_dead_load_goes_and_a_chain_of_operations_shares_one_slot() {
    let program = lower_body(&format!(
        r#"%a = "math.exp"(%x) : ({TILE}) -> {TILE}
           %y = "arith.negf"(%a) : ({TILE}) -> {TILE}"#
    ));
    let body = program.unwrap().body;
    assert_eq!(body.code.iter().filter(|at| matches!(at.op, Op::Load { .. })).count(), 1);
    assert_eq!(body.lanes, [1, 1024]);
}

#[test]
fn what_is_unknown_is_unsupported_at_its_line() {
    for (operation, what) in [
        (r#""tpu.novel"(%x)"#, "the operation `tpu.novel`"),
        (r#""math.exp"(%x) <{novel = true}>"#, "the attribute `novel` of `math.exp`"),
    ] {
        let error =
            lower_body(&format!(r#"%y = {operation} : ({TILE}) -> {TILE} loc("k.py":7:0)"#));
        let expected = format!("tilesim does not support {what}, used at k.py:7");
        assert_eq!(error.unwrap_err().to_string(), expected);
    }
}

#[test]
fn operations_whose_shapes_disagree_are_invalid() {
    for operation in [
        r#""arith.addf"(%x, %0)"#,
        r#""arith.addf"(%x)"#,
        r#""vector.shape_cast"(%0)"#,
        r#""tpu.transpose"(%x) <{permutation = array<i64: 0, 0>}>"#,
        r#""tpu.concatenate"(%x, %x) <{dimension = 0 : i32}>"#,
        r#""vector.extract_strided_slice"(%x) <{offsets = [1], sizes = [8], strides = [1]}>"#,
        r#""tpu.matmul"(%x, %x, %x) <{dimension_numbers =
            #tpu.dot_dimension_numbers<[1], [0], [0], [1], [0, 0, 1, 1], [], []>}>"#,
    ] {
        let result = lower_body(&format!("%y = {operation} : () -> {TILE}"));
        assert!(matches!(result, Err(Error::Invalid { .. })), "{operation}: {result:?}");
    }
}
