//! Checks `tcgen05.mma` against results that others measured on a B200. The data is not ours to
//! ship, so it is read from the folder that `TILESIM_B200_PUBLISHED` names.

use std::io::{Write, stderr};
use std::path::Path;

use tilesim_conformance::mma::{accumulator, element};
use tilesim_conformance::{Array, Arrays};
use tilesim_emulator::tensor_core::{
    Operand, Scaled, Side, multiply_accumulate, multiply_accumulate_scaled,
};
use tilesim_isa::mma::{Arithmetic, Element, Scaling, Unit};

fn open(file: &str) -> Option<Arrays> {
    let Some(folder) = std::env::var_os("TILESIM_B200_PUBLISHED") else {
        // The test harness would swallow `eprintln!`.
        let line = format!("skipped {file}: TILESIM_B200_PUBLISHED is not set\n");
        stderr().write_all(line.as_bytes()).unwrap();
        return None;
    };
    Some(Arrays::open(&Path::new(&folder).join(file)).unwrap())
}

fn text(array: &Array, row: usize) -> &str {
    str::from_utf8(array.bytes(&[row])).unwrap().trim_end_matches('\0')
}

/// One line of up to an instruction's depth, filled up with zeros. 64 elements are packed fp4.
fn operand(side: Side, element: Element, bits: &[u32]) -> Operand {
    let (mut operand, mut line) = (Operand::default(), [0; 32]);
    if bits.len() == 64 {
        line = std::array::from_fn(|byte| (bits[2 * byte] | bits[2 * byte + 1] << 4) as u8);
        operand.decode_packed(side, false, &[line]);
    } else {
        for (bytes, bits) in line.chunks_mut(element.bytes()).zip(bits) {
            bytes.copy_from_slice(&bits.to_le_bytes()[..element.bytes()]);
        }
        operand.decode(side, element, false, &[line]);
    }
    operand
}

#[test]
fn tcgen05_rows_have_the_published_bits() {
    let Some(mut arrays) = open("tcgen05_cases.npz") else { return };
    let mut get = |name| arrays.get(name).unwrap();
    let [name, a_type, b_type, d_type, scale_type] =
        ["name", "a_type", "b_type", "d_type", "scale_type"].map(&mut get);
    let [a, b, scale_a, scale_b] = ["a", "b", "scale_a", "scale_b"].map(&mut get);
    let [k, c, d, n_scales, saturate] =
        ["k", "c", "d", "n_scales", "saturate"].map(|name| get(name).words(&[]));
    assert_eq!(d.len(), 59);
    for row in 0..d.len() {
        let [a_type, b_type] = [&a_type, &b_type].map(|names| element(text(names, row)).unwrap());
        let a = &operand(Side::A, a_type, &a.words(&[row])[..k[row] as usize]);
        let b = &operand(Side::B, b_type, &b.words(&[row])[..k[row] as usize]);
        let scaling = match (text(&scale_type, row), n_scales[row]) {
            ("", 0) => None,
            ("ue8m0", 1) => Some(Scaling::Mxf8f6f4),
            ("ue8m0", 2) => Some(Scaling::Mxf4Block32),
            ("ue8m0", 4) => Some(Scaling::Mxf4Block16),
            ("ue4m3", 4) => Some(Scaling::Nvf4),
            other => panic!("row {row} has the scales {other:?}"),
        };
        let mut result = [c[row]];
        if let Some(scaling) = scaling {
            let a = Scaled { operand: a, scales: scale_a.bytes(&[row]).as_chunks().0 };
            let b = Scaled { operand: b, scales: scale_b.bytes(&[row]).as_chunks().0 };
            multiply_accumulate_scaled(scaling, a, b, &mut result, 1);
        } else {
            let (d, saturate) = (accumulator(text(&d_type, row)).unwrap(), saturate[row] != 0);
            let arithmetic = Arithmetic { unit: Unit::Tcgen05, a: a_type, b: b_type, d, saturate };
            multiply_accumulate(arithmetic, a, b, &mut result, 1);
        }
        assert_eq!(result, [d[row]], "{}", text(&name, row));
    }
}

#[test]
fn wmma_rows_have_the_published_bits() {
    for (ab_name, d_name) in [("f16", "f32"), ("f16", "f16"), ("bf16", "f32"), ("tf32", "f32")] {
        let Some(mut arrays) = open(&format!("wmma_{ab_name}.npz")) else { return };
        let [a, b, c, d] = ["a", "b", &format!("c_{d_name}"), &format!("d_{d_name}")]
            .map(|name| arrays.get(name).unwrap());
        let (ab, d_type) = (element(ab_name).unwrap(), accumulator(d_name).unwrap());
        let arithmetic =
            Arithmetic { unit: Unit::Tcgen05, a: ab, b: ab, d: d_type, saturate: false };
        assert_eq!(d.shape(), [5000]);
        for row in 0..5000 {
            let (a, b) =
                (operand(Side::A, ab, &a.words(&[row])), operand(Side::B, ab, &b.words(&[row])));
            let mut result = c.words(&[row]);
            multiply_accumulate(arithmetic, &a, &b, &mut result, 1);
            assert_eq!(result, d.words(&[row]), "{ab_name} into {d_name}, row {row}");
        }
    }
}
