"""`rcp.approx` and `rsqrt.approx` in f64."""

import pathlib

import numpy as np
import pytest

import tilesim

SAMPLES = pathlib.Path(__file__).parents[3] / "conformance/golden/h100-sfu/samples.npz"
MODULE = """.version 8.7
.target sm_90a
.address_size 64
.visible .entry k(.param .u64 p) {
    .reg .b64 at, x;
    ld.param.u64 at, [p];  cvt.u64.u32 x, %ctaid.x;  mad.lo.u64 at, x, 8, at;
    ld.global.b64 x, [at];  OPCODE x, x;  st.global.b64 [at], x;
}"""
UPPER_WORD = np.uint64(0xFFFFFFFF << 32)
NAN = np.uint64(0x7FFFFFFF << 32).view(np.float64)


def apply(opcode, values):
    out = np.array(values, np.float64)
    ptx = MODULE.replace("OPCODE", opcode)
    run = tilesim.run_ptx(ptx, "h100", entry="k", grid=len(out), block=1, args=[out])
    return out, [str(it) for it in run.launches[0].verdict.stand_ins]


@pytest.mark.parametrize(("name", "power"), [("rcp", 2), ("rsqrt", 1)])
def test_the_upper_word_is_that_of_the_recorded_f32_unit(name, power):
    with np.load(SAMPLES) as samples:
        x, y = (samples[f"{name}.approx.ftz.f32:{side}"] for side in ("in", "out"))
    fits = (x % 8 == 0) & (x > 1 << 23) & (x < 250 << 23)
    x, y = (it[fits].view(np.float32).astype(np.float64) for it in (x, y))
    assert len(x) > 500
    rng = np.random.default_rng(0)
    scale = rng.integers(-440, 440, len(x))
    x = np.ldexp(x, 2 * scale).view(np.uint64) | rng.integers(2**32, size=len(x), dtype=np.uint64)
    out, stand_ins = apply(f"{name}.approx.ftz.f64", x.view(np.float64))
    expected = np.ldexp(y, -power * scale).view(np.uint64) & UPPER_WORD
    np.testing.assert_array_equal(out.view(np.uint64), expected)
    assert not stand_ins


@pytest.mark.parametrize(
    ("name", "rest"), [("rcp", [-0.0, -0.25, 0.0]), ("rsqrt", [NAN, NAN, 2.0**-511])]
)
def test_the_special_values_are_the_manuals(name, rest):
    largest = 2.0 ** (1023 if name == "rcp" else 1022)
    x = [0.0, -0.0, 1e-310, -1e-310, np.inf, np.nan, -np.inf, -4.0, largest]
    expected = np.array([np.inf, -np.inf, np.inf, -np.inf, 0.0, NAN, *rest])
    assert apply(f"{name}.approx.ftz.f64", x)[0].tobytes() == expected.tobytes()


def test_rsqrt_without_ftz_is_an_accurate_stand_in():
    rng = np.random.default_rng(0)
    x = np.ldexp(rng.uniform(1, 2, 2000), rng.integers(-1074, 1024, 2000))
    out, stand_ins = apply("rsqrt.approx.f64", x)
    np.testing.assert_array_max_ulp(out, 1 / np.sqrt(x), 2)
    assert len(stand_ins) == 1 and "rsqrt.approx.f64" in stand_ins[0]
    out, _ = apply("rsqrt.approx.f64", [0.0, -0.0, np.inf, -1e-310, -np.inf, np.nan])
    np.testing.assert_array_equal(out, [np.inf, -np.inf, 0, np.nan, np.nan, np.nan])
