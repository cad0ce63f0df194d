"""`tilesim.check`, and the `tilesim` command that the package installs."""

import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import tilesim

COPY = {
    "id": "copy",
    "op": "async_copy",
    "target": "h100",
    "gmem_shape": [128, 128],
    "dtype": "float32",
    "slice_shape": [64, 64],
    "swizzle": 128,
}


def python(code, *arguments, stdin=""):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)


def test_a_refusal_has_jaxs_error_and_a_fix_that_passes():
    verdict = tilesim.check(COPY)
    assert (verdict["id"], verdict["ok"], verdict["class"]) == ("copy", False, "ValueError")
    assert verdict["message"] == (
        "Async copies with swizzle=128 require the last dimension of the slice to be exactly "
        "128 bytes i.e.  32 elements, but got 64 elements."
    )
    fixed = COPY | {change["field"]: change["to"] for change in verdict["fix"]}
    assert tilesim.check(fixed) == {"id": "copy", "ok": True}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.dtype("int16"), "BF16"])
def test_values_may_come_from_numpy_and_jax(dtype):
    shapes = {"gmem_shape": np.array([128, 128]), "slice_shape": (np.int64(64), 64)}
    assert tilesim.check(COPY | shapes | {"dtype": dtype})["ok"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"swizle": 64}, "^unknown field `swizle`; did you mean `swizzle`"),
        ({"gmem_shape": [128, 2**70]}, r"`gmem_shape\[1\]`: \d+ overflows"),
        ({"swizzle": object()}, "cannot hold <object"),
    ],
)
def test_a_malformed_config_raises(change, cause):
    with pytest.raises(ValueError, match=cause):
        tilesim.check(COPY | change)


def test_a_list_is_not_a_config():
    with pytest.raises(TypeError, match="not a list"):
        tilesim.check([COPY])


def test_checking_imports_neither_jax_nor_numpy():
    code = (
        f"import sys, tilesim; tilesim.check({COPY}); print({{'jax', 'numpy'}} & {{*sys.modules}})"
    )
    assert python(code).stdout == "set()\n"


def test_the_commands_entry_point_gives_the_same_verdict():
    code = "import sys; from tilesim._native import main; sys.exit(main())"
    result = python(code, "check", "--json", "-", stdin=json.dumps(COPY))
    assert result.returncode == 1
    assert json.loads(result.stdout) == tilesim.check(COPY) | {"file": "<stdin>", "line": 1}


def test_every_public_name_loads():
    assert [getattr(tilesim, name).__name__ for name in tilesim.__all__] == tilesim.__all__
    assert not hasattr(tilesim, "emulat")
