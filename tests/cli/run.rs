use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Cursor, Write};

use safetensors::tensor::TensorView;
use zip::write::SimpleFileOptions;

use crate::{Folder, SPLAT};

const MATMUL: &str = include_str!("../../examples/configs/matmul.json");

fn copy(dtype: &str) -> String {
    let shapes = r#""gmem_shape": [4, 32], "slice_shape": [2, 32], "slice_start": [1, 0]"#;
    format!(r#"{{"op": "async_copy", "target": "h100", "dtype": "{dtype}", {shapes}}}"#)
}

/// A `.npy` file of version 1.0.
pub fn npy(descr: &str, shape: &str, fortran: bool, data: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let order = if fortran { "True" } else { "False" };
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape}), }}\n");
    let start =
        [&b"\x93NUMPY\x01\x00"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes()];
    start.concat().into_iter().chain(data).collect()
}

pub fn npz(name: &str, npy: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file(format!("{name}.npy"), SimpleFileOptions::default()).unwrap();
    archive.write_all(npy).unwrap();
    archive.finish().unwrap().into_inner()
}

fn saved<T: npyz::Deserialize>(folder: &Folder, name: &str) -> Vec<T> {
    let mut archive = zip::ZipArchive::new(File::open(folder.path("out.npz")).unwrap()).unwrap();
    let file = archive.by_name(&format!("{name}.npy")).unwrap();
    npyz::NpyFile::new(file).unwrap().into_vec().unwrap()
}

fn bf16_bits(value: u16) -> u16 {
    (f32::from(value).to_bits() >> 16) as u16
}

#[test]
fn every_way_to_store_an_array_gives_the_same_copy() {
    let bits = || (0..128).flat_map(|value| bf16_bits(value).to_le_bytes());
    let floats = npy("<f4", "4, 32", false, (0..128u8).flat_map(|v| f32::from(v).to_le_bytes()));
    let raw: Vec<u8> = bits().collect();
    let view = TensorView::new(safetensors::Dtype::BF16, vec![4, 32], &raw).unwrap();
    for file in [
        npz("GMEM", &floats),
        floats,
        npy(">f8", "4, 32", false, (0..128u8).flat_map(|value| f64::from(value).to_be_bytes())),
        npy("|i1", "4, 32", true, (0..128).map(|at| at % 4 * 32 + at / 4)),
        npy("<u2", "4, 32", false, bits()),
        npy("<V2", "4, 32", false, bits()),
        safetensors::serialize([("weights", view)], None).unwrap(),
    ] {
        let folder = Folder::new().with("data", file);
        let outcome = folder.piping(&copy("bf16"), "run - --input data --output out.npz");
        assert_eq!((outcome.status, &*outcome.stderr), (0, ""));
        assert_eq!(saved::<f32>(&folder, "smem"), (32..96u8).map(f32::from).collect::<Vec<_>>());
        assert_eq!(saved::<u16>(&folder, "smem_bits"), (32..96).map(bf16_bits).collect::<Vec<_>>());
        let line = "result smem: bfloat16[2, 32] = 32.0000, 33.0000, 34.0000, 35.0000, ... (32.0000 to 95.0000)";
        assert!(outcome.stdout.contains(line), "{}", outcome.stdout);
    }
}

#[test]
fn the_ml_dtypes_that_a_file_can_name_keep_their_values() {
    // Each is -3.
    for (descr, element) in [("<V2", &[0x40, 0xc0][..]), (">V2", &[0xc0, 0x40]), ("<f1", &[0xc2])] {
        let folder = Folder::new().with("a.npy", npy(descr, "4, 32", false, element.repeat(128)));
        for dtype in ["bf16", "f16", "f32", "e4m3", "e5m2", "i16", "i8", "i4"] {
            let outcome = folder.piping(&copy(dtype), "run - -i a.npy --json");
            assert_eq!(outcome.json()[0]["inputs"][0]["first"][0], -3.0, "{descr} as {dtype}");
        }
        for dtype in ["u16", "u8"] {
            folder.piping(&copy(dtype), "run - -i a.npy").assert_fails(2, "is -3, which uint");
        }
    }
}

#[test]
fn raw_bytes_of_an_unknown_type_are_refused_with_a_way_out() {
    let file = |descr| npz("gmem", &npy(descr, "4, 32", false, [0xb8; 128]));
    let folder = Folder::new().with("raw.npz", file("<V1")).with("bits.npz", file("|u1"));
    for dtype in ["e2m1", "e5m2", "bf16", "i8", "u8", "i4", "f32"] {
        let outcome = folder.piping(&copy(dtype), "run - -i raw.npz");
        outcome.assert_fails(2, "save `array.astype(numpy.float32)`");
    }
    for file in ["raw", "bits"] {
        let outcome = folder.piping(&copy("e4m3"), &format!("run - -i {file}.npz --json"));
        assert_eq!(outcome.json()[0]["inputs"][0]["first"][0], -1.0);
    }

    let launch = r#"{"entry": "k", "grid": [1], "block": [1],
        "params": [{"buffer": "x", "dtype": "int8", "shape": [4]}]}"#;
    let module = ".version 8.0 .target sm_90 .address_size 64 .entry k(.param .u64 x) { ret; }";
    let buffers = npz("x", &npy("<V1", "4,", false, [0x0f; 4]));
    let folder = folder.with("k.json", launch).with("k.ptx", module).with("k.npz", buffers);
    folder.tilesim("run k.json --target h100").assert_fails(2, "array `x`: its elements are raw");
}

#[test]
fn a_seeded_matmul_is_the_product_of_the_inputs_that_it_saves() {
    let folder = Folder::new().with("mma.json", MATMUL);
    assert_eq!(folder.tilesim("run mma.json --seed 3 --output out.npz").status, 0);
    let [lhs, rhs, out] = ["lhs", "rhs", "out"].map(|name| saved::<f32>(&folder, name));
    assert!(lhs.iter().any(|&value| value < -0.9) && lhs.iter().any(|&value| value > 0.9));
    for (at, actual) in out.iter().enumerate() {
        let exact: f32 = (0..64).map(|k| lhs[at / 128 * 64 + k] * rhs[k * 128 + at % 128]).sum();
        assert!((actual - exact).abs() < 1e-4, "{at}: {actual} is not {exact}");
    }
    let first = fs::read(folder.path("out.npz")).unwrap();
    let folder = folder.with("first.npz", &first);
    for (arguments, is_same) in
        [("--input first.npz", true), ("--seed 4", false), ("--seed 3", true)]
    {
        assert_eq!(folder.tilesim(&format!("run mma.json -o out.npz {arguments}")).status, 0);
        assert_eq!(fs::read(folder.path("out.npz")).unwrap() == first, is_same, "{arguments}");
    }
}

#[test]
fn a_seeded_sparse_matmul_gets_valid_metadata() {
    let config = r#"{"op": "tcgen05_mma", "target": "b200", "m": 128, "n": 64, "k": 128,
        "lhs_dtype": "bf16", "rhs_dtype": "bf16", "sparse": true}"#;
    let folder = Folder::new().with("mma.json", config);
    let outcome = folder.tilesim("run mma.json --output out.npz");
    assert_eq!((outcome.status, &*outcome.stderr), (0, ""));
    let places = saved::<u8>(&folder, "metadata");
    assert!(places.chunks(2).all(|pair| pair[0] < pair[1] && pair[1] < 4));
    assert_eq!(places.chunks(2).collect::<BTreeSet<_>>().len(), 6);
    let [lhs, rhs, out] = ["lhs", "rhs", "out"].map(|name| saved::<f32>(&folder, name));
    for (at, actual) in out.iter().enumerate() {
        let product = |kept: usize| {
            let index = at / 64 * 64 + kept;
            lhs[index] * rhs[(kept / 2 * 4 + usize::from(places[index])) * 64 + at % 64]
        };
        let exact: f32 = (0..64).map(product).sum();
        assert!((actual - exact).abs() < 1e-4, "{at}: {actual} is not {exact}");
    }
}

#[test]
fn an_accumulator_is_added_if_it_is_given() {
    let filled = |shape, count, value| npy("|i1", shape, false, vec![value; count]);
    let folder = Folder::new()
        .with("lhs.npy", filled("64, 64", 4096, 2))
        .with("b.npy", filled("64, 128", 8192, 3))
        .with("acc.npy", filled("64, 128", 8192, 5));
    assert_eq!(
        folder.piping(MATMUL, "run - -i lhs.npy -i rhs=b.npy -i acc.npy -o out.npz").status,
        0
    );
    assert_eq!(saved::<f32>(&folder, "out"), vec![389.0; 8192]);
}

#[test]
fn the_first_accepted_record_of_each_operation_runs() {
    for name in tilesim_conformance::operations_with_verdicts() {
        let path = tilesim_conformance::golden_folder().join(format!("verdicts/{name}.jsonl"));
        let text = fs::read_to_string(path).unwrap();
        let record = text.lines().find(|line| line.contains(r#""ok": true"#)).unwrap();
        let outcome = Folder::new().piping(record, "run -");
        assert_eq!(outcome.status, 0, "{record}: {}", outcome.stderr);
        assert!(outcome.stdout.starts_with(name) && outcome.stdout.contains("\nresult "));
    }
}

#[test]
fn an_unfit_array_is_named_and_the_old_output_stays() {
    let ones = |descr, shape, bytes| npy(descr, shape, false, vec![1; bytes]);
    for (dtype, file, cause) in [
        ("i8", ones("|i1", "32, 4", 128), "a: `gmem`: its shape must be [4, 32], not [32, 4]"),
        ("i8", ones("<i2", "4, 32", 256), "its element 0 is 257, which int8 cannot hold"),
        ("i8", ones("<f2", "4, 32", 256), "which int8 cannot hold"),
        ("i4", npy("|i1", "4, 32", false, 0..128), "its element 8 is 8, which int4 cannot hold"),
        ("f32", ones("<V4", "4, 32", 512), "raw bytes or bcomplex32"),
        ("f32", ones("<c4", "4, 32", 512), "no operation takes elements of type complex32"),
        ("i8", ones("|i1", "4, 32", 100), "a: it is truncated"),
        ("i8", ones("|i1", "4000000000, 4000000000", 1), "has more than"),
        ("i8", ones("<c8", "4, 32", 1024), "no operation takes elements of type"),
        ("i8", b"1,2,3".to_vec(), "a: it is not a .npy, .npz or safetensors file"),
    ] {
        let folder = Folder::new().with("a", file).with("out.npz", "old");
        folder.piping(&copy(dtype), "run - -i a -o out.npz").assert_fails(2, cause);
        assert_eq!(fs::read(folder.path("out.npz")).unwrap(), b"old");
    }
}

#[test]
fn a_misnamed_array_is_not_replaced_by_a_seeded_one() {
    let folder = Folder::new().with("lsh.npy", npy("|i1", "64, 64", false, [0; 4096]));
    folder.piping(MATMUL, "run - -i lsh.npy").assert_fails(2, "did you mean `lhs`?");
    folder.piping(MATMUL, "run - -i lhs=lsh.npy -i lhs=lsh.npy").assert_fails(2, "given twice");
}

#[test]
fn each_kind_of_failure_has_its_status() {
    let folder = Folder::new();
    folder.piping(MATMUL, "run - --target b200").assert_fails(1, "<stdin>:1: refused[");
    folder.piping(&SPLAT[..20], "run -").assert_fails(2, "<stdin>:1: the JSON ends");
    folder.piping(SPLAT, "run - -o absent/out.npz").assert_fails(2, "cannot write absent/out.npz");
    folder.piping(&copy("i8").replace("[4,", "[40000000,"), "run -").assert_fails(3, "unsupported");
}

#[test]
fn an_id_chooses_among_several_configs() {
    let both = format!("{SPLAT}\n{}", copy("i8").replace('{', r#"{"id": "b", "#));
    let folder = Folder::new().with("a.jsonl", both);
    folder.tilesim("run a.jsonl").assert_fails(2, "a.jsonl:2: this is a second config");
    folder.tilesim("run a.jsonl --id c").assert_fails(2, "no config has the id \"c\"");
    assert!(folder.tilesim("run a.jsonl --id b").stdout.starts_with("async_copy on h100\n"));
}
