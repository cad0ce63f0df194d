"""Makes JAX's test utilities report an emulated target, so that its hardware tests do not skip."""

import importlib
import pathlib
import sys
import types
from unittest import mock

import jax

from tilesim._launch import Target


def add_test_modules(checkout: pathlib.Path) -> None:
    """The wheel leaves out the modules that only tests use."""
    for name in ("jax._src", "jax._src.pallas", "jax.experimental.mosaic.gpu"):
        importlib.import_module(name).__path__.append(str(checkout / name.replace(".", "/")))


def report_as_device(target: Target) -> None:
    """For the rest of the process. JAX's own lowerings are left to `tilesim.emulate`."""
    device = types.SimpleNamespace(**target.device)
    platform, version = ("gpu", "cuda") if target.family == "GPU" else ("tpu", "tpu")
    backend = types.SimpleNamespace(platform=platform, platform_version=version)
    utilities = importlib.import_module("jax._src.test_util")
    vars(utilities).update(
        xla_bridge=mock.Mock(
            wraps=utilities.xla_bridge,
            get_backend=lambda *_: backend,
            devices=lambda *_, **__: [device],
            local_devices=lambda *_, **__: [device],
        ),
        cuda_versions=types.SimpleNamespace(cuda_runtime_get_version=lambda: 13000),
        is_libtpu_at_least=lambda *_, **__: True,
        is_cloud_tpu_at_least=lambda *_, **__: True,
    )
    runtime = types.ModuleType("jax._src.lib.mosaic_gpu")
    vars(runtime)["_mosaic_gpu_ext"] = types.SimpleNamespace(_sync_all_devices=jax.effects_barrier)
    sys.modules[runtime.__name__] = vars(sys.modules["jax._src.lib"])["mosaic_gpu"] = runtime
