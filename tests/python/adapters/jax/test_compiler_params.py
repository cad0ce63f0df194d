"""Every field of both `CompilerParams`, set to something other than its default."""

import dataclasses
import json

import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE, gpu_double, tpu_double

import tilesim


def others(field):
    """The values to try. A field that JAX adds fails here until it is listed."""
    if isinstance(field.default, bool) and field.name != "has_side_effects":
        return [not field.default]
    return {
        "allow_input_fusion": lambda: [[True]],
        "collective_id": lambda: [1],
        "dimension_semantics": lambda: [()],
        "flags": lambda: [{}, {"a": False, "b": 2, "c": 0.5, "d": np.float64("inf")}],
        "has_side_effects": lambda: [True, *pltpu.SideEffectType],
        "internal_scratch_in_bytes": lambda: [4096, np.int64(4096)],
        "lowering_semantics": lambda: list(plgpu.LoweringSemantics),
        "max_concurrent_steps": lambda: [2],
        "profile_dir": lambda: ["."],
        "profile_space": lambda: [16],
        "profile_trace_scope": lambda: list(type(field.default)),
        "reduction_scratch_bytes": lambda: [6144],
        "serialization_format": lambda: [1],
        "vmem_limit_bytes": lambda: [1 << 24],
    }[field.name]()


def fields(kind, but):
    """JAX itself refuses those of `but` for such a kernel."""
    tried = [field for field in dataclasses.fields(kind) if field.name not in but]
    return pytest.mark.parametrize("field", tried, ids=lambda it: it.name)


@fields(pltpu.CompilerParams, but=["opt_level", "use_tc_tiling_on_sc"])
def test_tpu(field, tmp_path):
    needs = {"collective_id": {"allow_collective_id_without_custom_barrier": True}}
    for value in others(field):
        params = pltpu.CompilerParams(**{field.name: value}, **needs.get(field.name, {}))
        with tilesim.emulate("tpu-v6e") as run:
            np.testing.assert_array_equal(tpu_double(TILE, compiler_params=params), 2 * TILE)
        run.launches[0].save(tmp_path / "saved.tilesim")
        if field.name == "vmem_limit_bytes":
            assert json.loads(run.launches[0].to_json())["compiler_params"][field.name] == value


@fields(plgpu.CompilerParams, but=["dimension_semantics"])
def test_gpu(field, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    profile = {"profile_dir": ".", "profile_space": 64} if field.name.startswith("profile") else {}
    for value in others(field):
        params = plgpu.CompilerParams(**profile | {field.name: value})
        with tilesim.emulate("h100"):
            np.testing.assert_array_equal(gpu_double(TILE, compiler_params=params), 2 * TILE)
