use tilesim_isa::Site;
use tilesim_isa::number::Float;

use super::*;

const SAMPLE: &str = r##"#map = affine_map<(d0, d1) -> (d1, d0)>
"builtin.module"() ({
  "func.func"() <{function_type = (i32) -> (), sym_name = "f"}> ({
  ^bb0(%arg0: memref<8x?xbf16, strided<[?, 1], offset: 4>, #gpu.address_space<workgroup>> loc("x_ref")):
    %0:2 = "test.pair"(%arg0) <{text = "a\0A\22b", map = #map}> {flag} : (i32) -> (i1, !llvm.struct<(ptr<3>, array<2 x i64>)>) loc(#loc3)
    %1 = "test.constant"() <{value = dense<[1.5, 0xFF800000]> : vector<2xf32>}> : () -> vector<2xf32> loc(unknown)
    "test.if"(%0#1) ({
      "test.inner"() <{dim = #gpu<dim y>, sizes = array<i64: 3, -1>}> : () -> () loc("no line")
    }) : (i1) -> () loc(#loc1)
  }) : () -> ()
}) : () -> ()
#loc1 = loc("first.py":3:4 to 5:1)
#loc2 = loc("second.py":7:2 to :9)
#loc3 = loc("get"(callsite(#loc1 at #loc2)))
"##;

fn parse(text: &str) -> Result<Module<'_>, Error> {
    Module::parse(text, &Site::new("caller.py", 1))
}

fn body<'m, 't>(module: &'m Module<'t>) -> &'m Region<'t> {
    &module.functions().next().unwrap().regions[0]
}

#[test]
fn reads_types_and_values() {
    let module = parse(SAMPLE).unwrap();
    let Region { arguments, operations } = body(&module);
    let Type::MemRef(memref) = module.type_of(arguments[0]) else { panic!("not a memref") };
    assert_eq!(memref.shape, [Some(8), None]);
    assert_eq!(memref.strided, Some((vec![None, Some(1)], Some(4))));
    assert_eq!(memref.attributes, ["#gpu.address_space<workgroup>"]);
    assert_eq!(module.name_of(arguments[0]), Some("x_ref"));
    assert_eq!(operations[2].operands, [operations[0].results[1]]);
    let fields = vec![Type::Pointer(3), Type::Array(2, Box::new(Type::Int(64)))];
    assert_eq!(module.type_of(operations[0].results[1]), &Type::Struct(fields));
}

#[test]
fn reads_attributes() {
    let module = parse(SAMPLE).unwrap();
    let [pair, constant, branch] = &body(&module).operations[..] else { panic!("not three") };
    assert_eq!(pair.attribute("text").unwrap().string().unwrap(), "a\n\"b");
    assert!(pair.attribute("flag").unwrap().is_set());
    let map = Attribute::Dialect { name: "affine_map", body: "(d0, d1) -> (d1, d0)" };
    assert_eq!(pair.attribute("map"), Some(&map));
    let bits = constant.attribute("value").unwrap().dense_bits(&Type::Float(Float::F32));
    assert_eq!(bits.unwrap(), [0x3fc0_0000, 0xff80_0000]);
    let inner = &branch.regions[0].operations[0];
    assert_eq!(inner.attribute("dim").unwrap().case(), Some("y"));
    assert_eq!(inner.attribute("sizes").unwrap().integers().unwrap(), [3, -1]);
}

#[test]
fn a_hexadecimal_constant_is_little_endian() {
    let dense = Attribute::Dense(Box::new(Attribute::String("0x0102FF00")));
    assert_eq!(dense.dense_bits(&Type::Int(16)).unwrap(), [0x0201, 0x00ff]);
}

#[test]
fn a_site_is_the_callers_line_or_an_enclosing_one() {
    let module = parse(SAMPLE).unwrap();
    let operations = &body(&module).operations;
    let place = |op: &Operation| module.sites[op.site].to_string();
    assert_eq!(place(&operations[0]), "second.py:7");
    assert_eq!(place(&operations[1]), "caller.py:1");
    assert_eq!(place(&operations[2].regions[0].operations[0]), "first.py:3");
}

#[test]
fn errors_give_the_position_and_the_cause() {
    let error = parse(&SAMPLE.replace("(%0#1)", "(%9)")).unwrap_err();
    assert_eq!(error.to_string(), "malformed MLIR at line 7, column 17: %9 is not defined here");
}

#[test]
fn deep_nesting_is_refused() {
    let error = parse(&"\"a\"() ({".repeat(100_000)).unwrap_err();
    assert!(error.to_string().contains("nested more than"), "{error}");
}

#[test]
fn every_truncation_is_an_error() {
    for end in 0..SAMPLE.trim_end().len() {
        assert!(parse(&SAMPLE[..end]).is_err(), "accepted the first {end} bytes");
    }
}

#[test]
fn only_a_marked_location_is_a_chain_of_calls() {
    for (location, expected) in [
        (r#"fused<"calls">["a":1, "a":2, unknown, "a":3]"#, &[1, 2, 3][..]),
        (r#"fused["a":1, "a":2]"#, &[1]),
        (r#"callsite("a":1 at fused<"calls">["a":2, "a":3])"#, &[2, 3]),
        (r#"callsite("a":1 at "scan"(fused<"loop">["a":2]))"#, &[1]),
    ] {
        let text = format!(r#""builtin.module"() : () -> () loc({location})"#);
        let module = parse(&text).unwrap();
        let lines: Vec<_> = module.sites[module.root.site].chain().map(|it| it.line).collect();
        assert_eq!(lines, expected, "{location}");
    }
}
