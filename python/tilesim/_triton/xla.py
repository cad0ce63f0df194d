"""Compiles Triton IR to PTX with Triton's wheel, as the copy of Triton inside XLA would.

XLA's pipeline is in its `backends/gpu/codegen/triton/compilation_pipeline_cuda.cc`, and its
settings for LLVM in `service/gpu/llvm_gpu_backend/`.
"""

import dataclasses
import functools
import hashlib
import json
import os
import pathlib
import tempfile

import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.cache import get_cache_manager

VERSION: str = triton.__version__
_CACHED = "tilesim.json"


@dataclasses.dataclass(frozen=True)
class Compiled:
    ptx: str
    entry: str
    warps: int
    shared_bytes: int
    tensor_columns: int
    scratch_bytes: int
    """Of global memory, for each block."""


@functools.lru_cache(256)
def compile_ir(text: str, capability: int, warps: int, stages: int) -> Compiled:
    """Raises `RuntimeError` if Triton cannot, and has then printed why."""
    backend = CUDABackend(GPUTarget("cuda", capability, 32))
    # XLA leaves LLVM's contraction off, and has libdevice keep subnormals.
    settings = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
    options = backend.parse_options({"num_warps": warps, "num_stages": stages, **settings})
    cache = get_cache_manager(_key(text, backend.hash(), options.hash()))
    if not triton.knobs.compilation.always_compile and (path := cache.get_file(_CACHED)):
        return Compiled(**json.loads(pathlib.Path(path).read_bytes()))

    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".ttir") as file:
        file.write(text)
        file.flush()
        module = libtriton.ir.parse_mlir_module(file.name, context)
    module.context = context
    facts: dict[str, int | None] = {"num_warps": warps}
    for stage in (backend.make_ttir, backend.make_ttgir, backend.make_llir, backend.make_ptx):
        module = stage(module, facts, options, capability)
    sizes = (
        facts[name] or 0 for name in ("num_warps", "shared", "tmem_size", "global_scratch_size")
    )
    compiled = Compiled(module, str(facts["name"]), *sizes)
    cache.put(json.dumps(vars(compiled)), _CACHED, binary=False)
    return compiled


def _key(*parts: str) -> str:
    """No key of Triton's own, so a real GPU never gets the entry. Triton hashes all of its library,
    which takes longer than compiling a small kernel."""
    files = [os.stat(path) for path in (libtriton.__file__, __file__)]
    builds = [(file.st_size, file.st_mtime_ns) for file in files]
    environment = sorted(libtriton.get_cache_invalidating_env_vars().items())
    return hashlib.sha256(
        ascii(("tilesim", VERSION, builds, environment, parts)).encode()
    ).hexdigest()
