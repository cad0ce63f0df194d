"""Gives JAX's answer to each config on standard input, for `tilesim fuzz --differential`.

An answer is `accepted`; `refused`, if JAX raises a message of its own on purpose; or `crashed`,
for a bare assertion, a dump of MLIR's verifier or an accident. No hook of tilesim is installed.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import sys
import traceback
import warnings
from typing import Any
from unittest import mock

import jax
from jax.experimental.mosaic.gpu import utils

from tilesim._jax.configs import KERNELS, Config
from tilesim._launch import Target

_PATIENCE_SECONDS = 30
_CASES_PER_CACHE = 50
_VARYING = re.compile(r"Block spec for |OpResult\(|<jaxlib\.|%\d+ = ")
"""From here on, a message has paths, addresses or MLIR."""
_NO_DIAGNOSIS = re.compile(
    "internal verification error|The 'memory_space' attribute|number of in_tmem_layouts"
    "|is_signed must be|Misaligned barrier|`a_sparse_metadata` shape|is not canonical"
    "|Only power of 2 bitwidths|vector length must be 1 or"
)
"""Raised on purpose, but about JAX's own state or the rest of the kernel."""


def _lower(config: Config) -> None:
    target = Target.named(config["target"])
    device: contextlib.AbstractContextManager[Any]
    if target.family == "GPU":
        capability = tuple(map(int, target.device["compute_capability"].split(".")))
        device = mock.patch.object(utils, "_infer_arch", lambda: capability)
    else:
        chip = jax.sharding.AbstractDevice(target.device["device_kind"], 1, "tpu")
        mesh = jax.sharding.AbstractMesh((), (), abstract_device=chip)
        device = jax.sharding.use_abstract_mesh(mesh)
    is_wide = any(name.endswith("dtype") and "64" in str(it) for name, it in config.items())
    with device, jax.enable_x64(is_wide):
        function, arguments = KERNELS[config["op"]](config)
        platform = "cuda" if target.family == "GPU" else "tpu"
        jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))


def answer(config: Config) -> dict[str, Any]:
    try:
        _lower(config)
    except Exception as error:
        frame, message = traceback.extract_tb(error.__traceback__)[-1], str(error)
        is_meant = frame.filename.startswith(jax.__path__[0]) and "raise " in (frame.line or "")
        is_refusal = is_meant and " " in message and not _NO_DIAGNOSIS.search(message)
        if config.get("lowering_semantics") == "warpgroup":
            # No check guards a plain load, and the uses of a loaded value choose its registers.
            stack = traceback.extract_tb(error.__traceback__)
            is_in_load = config["op"] == "tmem_ref" and any(it.name == "load" for it in stack)
            is_unchecked = config.get("access") == "load"
            is_refusal = is_refusal and not is_in_load and not is_unchecked
        start, *rest = _VARYING.split(message, 1)
        return {
            "answer": "refused" if is_refusal else "crashed",
            "class": type(error).__name__,
            "message": start,
            "is_whole": not rest,
        }
    return {"answer": "accepted"}


def _serve() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_traceback_filtering", "off")
    warnings.simplefilter("ignore")
    with open(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)
        for number, line in zip(itertools.count(1), sys.stdin):
            signal.alarm(_PATIENCE_SECONDS)
            print(json.dumps(answer(json.loads(line))), file=answers)
            signal.alarm(0)
            if number % _CASES_PER_CACHE == 0:
                jax.clear_caches()


if __name__ == "__main__":
    print(jax.__version__) if "--version" in sys.argv else _serve()
