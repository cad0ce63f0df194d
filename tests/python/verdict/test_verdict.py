"""`launch.verdict` and `require`, through each way in."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from meshes import on_devices, rows
from processes import finish, run_module, start
from small_kernels import TILE, gpu_deadlock, gpu_double, like, line_of, tpu_double
from unproved_kernels import BODY_LINE, LAST_WRITER, OWN_WORD, module, run

import tilesim

pytestmark = pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")
chips = pytest.mark.parametrize(
    ("target", "double"), [("h100", gpu_double), ("tpu-v5e", tpu_double)]
)


@chips
def test_a_plain_kernel_is_proved(target, double):
    with tilesim.emulate(target, require="deterministic") as block:
        double(TILE)
    (launch,) = block.launches
    assert launch.verdict.deterministic and str(launch.verdict).startswith("deterministic")
    assert (launch.verdict.reasons, launch.verdict.stand_ins) == ((), ())
    assert pickle.loads(pickle.dumps(launch)).verdict == launch.verdict == launch.inspect().verdict


@chips
def test_each_device_has_a_verdict(target, double):
    with tilesim.emulate(target) as block:
        on_devices(2, double, rows(2))
    assert [launch.verdict.deterministic for launch in block.launches] == [True, True]


@chips
def test_nothing_is_proved_with_checks_off(target, double):
    options = {"checks": "off", "require": "deterministic"}
    with pytest.raises(tilesim.KernelError, match="checks off"), tilesim.emulate(target, **options):
        double(TILE)


def test_a_launch_that_does_not_end_has_none():
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("h100") as block:
        gpu_deadlock(TILE)
    assert (block.launches[0].verdict, raised.value.launch.verdict) == (None, None)


def test_a_reason_has_its_sentence_and_its_line():
    verdict = run(LAST_WRITER).launches[0].verdict
    reason = verdict.reasons[0]
    assert (verdict.deterministic, reason.file, reason.line) == (False, "<ptx>", BODY_LINE)
    assert f"<ptx>:{BODY_LINE}" in str(reason) and str(verdict).startswith(f"not proved: {reason}")
    assert json.loads(verdict.to_json())["reasons"][0]["message"] == reason.message


def test_an_ignored_finding_is_a_reason():
    block = run("st.global.u32 [out], block", ignore=[("race", f"<ptx>:{BODY_LINE}")])
    assert block.findings == [] and "`race`" in str(block.launches[0].verdict)


@pytest.mark.parametrize("checks", ["raise", "warn", "off"])
def test_require_fails_whatever_checks_and_ignore_say(checks):
    out, ignore = np.zeros((2, 4), np.uint32), [("unproved", f"<ptx>:{BODY_LINE}")]
    with pytest.raises(tilesim.KernelError) as raised:
        run(LAST_WRITER, out, checks=checks, ignore=ignore, require="deterministic")
    finding, reasons = raised.value.finding, raised.value.launch.verdict.reasons
    assert (finding.kind, finding.line) == ("unproved", reasons[0].line)
    assert finding.notes == tuple(map(str, reasons))
    assert out[1, 1] != 0


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"require": "fast"}, ValueError, "'fast'"),
        ({"require": True}, ValueError, "require must be 'deterministic'"),
        ({"schedules": 0}, ValueError, "schedules must be from 1"),
        ({"schedules": 2.0}, TypeError, "schedules must be an integer"),
    ],
)
def test_a_bad_option_is_refused(options, error, said):
    with pytest.raises(error, match=said):
        run(OWN_WORD, **options)


def test_a_tpus_stand_ins_are_named_and_are_no_reasons():
    def kernel(x_ref, out_ref):
        pltpu.prng_seed(1)
        noise = pltpu.prng_random_bits(TILE.shape).astype(jnp.float32)  # bits
        exact = pl.reciprocal(x_ref[...])
        out_ref[...] = pl.reciprocal(jnp.exp(exact) + jnp.exp(noise), approx=True)  # functions

    with tilesim.emulate("tpu-v5e", require="deterministic") as block:
        pl.pallas_call(kernel, out_shape=like(TILE))(TILE)
    verdict, line = block.launches[0].verdict, line_of("functions", __file__)
    assert [(one.name, one.line) for one in verdict.stand_ins] == [
        ("prng_random_bits", line_of("bits", __file__)),
        ("exp", line),
        ("reciprocal(approx=True)", line),
    ]
    assert f"`exp` at {__file__}:{line}" in str(verdict)


def test_a_print_is_no_logarithm():
    def kernel(x_ref, out_ref):
        pl.debug_print("hello")
        out_ref[...] = x_ref[...]

    with tilesim.emulate("tpu-v5e") as block:
        jax.block_until_ready(pl.pallas_call(kernel, out_shape=like(TILE))(TILE))
    assert block.launches[0].verdict.stand_ins == ()


@pytest.mark.parametrize("name", ["%clock", "%globaltimer_hi", "%smid"])
def test_a_gpus_stand_ins_are_named(name):
    loaded = tilesim.load_ptx(module(f"mov.u32 v, {name}; st.global.u32 [out], v"), "h100")
    for _ in range(2):
        (launch,) = loaded.launch("k", grid=1, block=1, args=[np.zeros(1, np.uint32)]).launches
        assert [(one.name, one.line) for one in launch.verdict.stand_ins] == [(name, BODY_LINE)]


SCRIPT = """
    import contextlib
    from unproved_kernels import TERMS, summed_rows
    gpu_double(TILE)
    with contextlib.suppress(Exception):
        summed_rows(TERMS).block_until_ready()
"""


@pytest.mark.parametrize(
    ("options", "status", "kinds"),
    [
        ([], 0, set()),
        (["--require=deterministic"], 1, {"unproved"}),
        (["--schedules=16"], 0, {"nondeterministic"}),
    ],
)
def test_the_runner(tmp_path, options, status, kinds):
    command = "--target=h100", "--checks=warn", "--json", *options, "script.py"
    returned, out, error = run_module(tmp_path, SCRIPT, *command)
    answer = json.loads(out)
    assert (returned, {one["kind"] for one in answer["findings"]}) == (status, kinds)
    assert [one["verdict"]["deterministic"] for one in answer["launches"]] == [True, False]
    assert "2 launches checked" in error and error.endswith(", 1 proved deterministic\n")


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_pytest(tmp_path, workers):
    code = """
        import pytest
        from unproved_kernels import TERMS, summed_rows

        def test_proved(): gpu_double(TILE)

        @pytest.mark.emulate(checks="warn")
        def test_unproved(): summed_rows(TERMS)

        @pytest.mark.emulate(require=None)
        def test_excused(): summed_rows(TERMS)
    """
    command = "-m", "pytest", "--emulate=h100", "--emulate-require=deterministic", *workers
    status, out, _ = finish(start(tmp_path, "test_it.py", code, *command))
    assert status == 1 and "1 failed, 2 passed" in out and "FAILED test_it.py::test_unproved" in out
    assert "error[unproved]" in out and ", 1 proved deterministic" in out.splitlines()[-2]
