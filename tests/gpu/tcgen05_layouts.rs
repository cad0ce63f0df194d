//! Transfers and descriptors, each by itself against CuTe.

use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::tcgen05::{InstructionDescriptor, Kind, TransferShape, Variant};

use crate::kernel::Ptx;
use crate::tcgen05_bench::{Block, LANE, Layout, SharedLayout, figure, figures, run};

/// The other tests fill and read tensor memory in this shape.
#[test]
fn the_plain_shape_has_a_lane_for_each_thread() {
    let words = figure("tcgen05.ld.sync.aligned.32x32b.x128.b32");
    let [values, places] = [1, 2].map(|index| Layout::parse(words[index]));
    for (thread, register) in (0..32).flat_map(|thread| (0..128).map(move |at| (thread, at))) {
        let cell = TransferShape::L32x32b.cell(thread as u32, register as u32, 1);
        let address = places.at(values.at(thread + 32 * 32 * register));
        assert_eq!(cell.lane as usize * LANE + 32 * cell.column as usize, address);
    }
}

#[test]
fn every_load_and_store_moves_the_cells_that_cute_says() {
    let all = [figures("tcgen05.ld"), figures("tcgen05.st")].concat();
    assert_eq!(all.len(), 148);
    for words in all {
        let (opcode, loads) = (words[0], words[0].starts_with("tcgen05.ld"));
        let [values, places] = [2, 3].map(|index| Layout::parse(words[index]));
        let (count, last) = (values.size() / 1024, places.at(places.size() - 1));
        // Shapes of 16 lanes take turns in the two halves of a warp's lanes.
        let lane = if last / LANE < 16 { 16 * (count.ilog2() as usize % 2) } else { 0 };
        let registers = Vec::from_iter((0..count).map(|index| format!("%v{index}"))).join(", ");
        let split = if opcode.contains("bx2") { format!(", {}", words[1]) } else { String::new() };
        let (plain, wait) =
            (format!("sync.aligned.32x32b.x{count}.b32"), "tcgen05.wait::ld.sync.aligned;");
        let moves = if loads {
            format!(
                "{opcode} {{{registers}}}, [%r3]{split}; {wait} tcgen05.st.{plain} [%r1], {{{registers}}};"
            )
        } else {
            format!(
                "tcgen05.ld.{plain} {{{registers}}}, [%r1]; {wait} {opcode} [%r3]{split}, {{{registers}}};"
            )
        };
        let text = format!(
            "{{ .reg .b32 %v<128>; add.u32 %r3, %r1, {}; {moves} tcgen05.wait::st.sync.aligned; }}",
            lane << 16
        );
        let mut before = Block::random(512, (last % LANE).div_ceil(32).max(32));
        let mut after = run(&[before.clone()], None, 0, &text).unwrap().remove(0);
        let (registers, cells) =
            if loads { (&mut after, &mut before) } else { (&mut before, &mut after) };
        for (thread, bit) in
            (0..128).flat_map(|thread| (0..2 * count).map(move |at| (thread, 16 * at)))
        {
            let cell =
                (thread / 32 * 32 + lane) * LANE + places.at(values.at(thread % 32 + 32 * bit));
            assert_eq!(
                registers.bytes::<2>(thread * LANE + bit),
                cells.bytes::<2>(cell),
                "{opcode}"
            );
        }
    }
}

#[test]
fn every_copy_fills_the_lanes_that_cute_says() {
    let all = figures("tcgen05.cp");
    assert_eq!(all.len(), 5);
    for words in all {
        let [sources, places] = [1, 2].map(|index| Layout::parse(words[index]));
        let rows = words[0].split(['.', 'x']).nth(3).unwrap().parse::<usize>().unwrap();
        for (name, group) in [("smem.K.INTER.16", 1), ("smem.K.SW64.16", 2)] {
            let (layout, mut blocks) =
                (SharedLayout::named(name), vec![Block::random(8192, 32); group]);
            blocks[group - 1].shared.reverse();
            let text =
                format!("@%p1 {} [%r0], %d0;", words[0].replace("::1.", &format!("::{group}.")));
            for mut block in run(&blocks, None, layout.descriptor, &text).unwrap() {
                for index in 0..places.size() {
                    // CuTe counts the source in the order of the places, without their repeats.
                    let (address, source) = (places.at(index), sources.at(index));
                    let row = source % rows.min(32)
                        + 32 * match words[0].ends_with("01_23") {
                            true => source / (32 * 128),
                            false => source % rows / 32,
                        };
                    if address % 8 == 0 {
                        let expected = block.shared[layout.at(row, address % LANE / 8)];
                        assert_eq!(*block.bytes(address), [expected], "{text}");
                    }
                }
            }
        }
    }
}

#[test]
fn matrix_descriptors_address_cutes_canonical_layouts() {
    let all = figures("smem.");
    assert_eq!(all.len(), 13);
    for name in all.into_iter().map(|words| words[0]) {
        let layout = SharedLayout::named(name);
        let descriptor = MatrixDescriptor::of_tcgen05(layout.descriptor).unwrap();
        assert_eq!(descriptor.encode() | (1 << 46), layout.descriptor);
        let (width, depth) = (layout.width as u32, layout.modes[1].size() as u32);
        for (line, k) in (0..256).flat_map(|line| (0..depth).map(move |k| (line, k))) {
            let ours = match name.starts_with("smem.K") {
                true => descriptor.k_major(line, k * width),
                false => descriptor.mn_major(line * width, k),
            };
            assert_eq!(ours as usize, layout.at(line as usize, (k * width) as usize), "{name}");
        }
    }
}

#[test]
fn instruction_descriptors_mean_what_cutlass_made_them_from() {
    for (name, kind, paired, meaning) in [
        ("bf16", Kind::F16, false, "64x24 Float(Bf16) Float(Bf16) F32 None; transpose A, negate B"),
        ("tf32", Kind::Tf32, true, "256x256 Tf32 Tf32 F32 None; transpose B, negate A"),
        ("i8", Kind::I8, false, "128x48 U8 S8 S32 None; saturate"),
        ("f8", Kind::F8f6f4, false, "128x8 Float(E5m2) Float(E3m2) F16 None; "),
        ("mxf8", Kind::Mxf8f6f4, false, "128x40 Float(E2m3) Float(E2m1) F32 Some(Mxf8f6f4); "),
        ("nvf4", Kind::Mxf4Block16, true, "256x192 Float(E2m1) Float(E2m1) F32 Some(Nvf4); "),
    ] {
        let bits = figure(&format!("idesc.{name}"))[0].parse().unwrap();
        let variant = Variant { kind, paired, sparse: name == "i8", weight_stationary: false };
        let decoded = InstructionDescriptor::decode(bits, variant).unwrap();
        let InstructionDescriptor { m, n, arithmetic: types, scaling, transpose, negate, .. } =
            decoded;
        let names = ["transpose A", "transpose B", "negate A", "negate B", "saturate"];
        let flags = transpose.into_iter().chain(negate).chain([types.saturate]).zip(names);
        let flags = Vec::from_iter(flags.filter(|flag| flag.0).map(|flag| flag.1)).join(", ");
        assert_eq!(
            format!("{m}x{n} {:?} {:?} {:?} {scaling:?}; {flags}", types.a, types.b, types.d),
            meaning
        );
        assert_eq!(decoded.encode(variant), Some(bits));
    }
}

#[test]
fn the_b200_has_no_reducing_load() {
    let load =
        "tcgen05.ld.red.sync.aligned.32x32b.x2.max.abs.NaN.f32 {%r1, %r2}, %r0, [%r3]; STORE_R0";
    Ptx::new(&[load]).assert_finding("illegal-instruction", 1, "it needs `sm_103f`");
}
