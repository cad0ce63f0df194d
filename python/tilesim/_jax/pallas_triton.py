"""Takes XLA's part in a `pallas_call` for the Triton backend: compiles the IR, and launches it."""

import dataclasses
import importlib
import sys
from typing import Any

import jax

from tilesim._findings import Unsupported, unsupported
from tilesim._jax.lines import call_site
from tilesim._jax.private import ir, mlir, pallas_call
from tilesim._jax.ptx_calls import Kernel, PtxCalls, emitted_by, refusal
from tilesim._jax.triton_ir import for_the_wheel

_CUSTOM_CALL = "__gpu$xla.gpu.triton"
_TENSOR_COLUMNS = 512


def lower(calls: PtxCalls, ctx: Any, *operands: Any, **params: Any) -> Any:
    # JAX chooses the backend as on a GPU, and raises its own error if it has none.
    rule = mlir._lowerings[pallas_call.pallas_call_p].rule
    with (
        calls.device.errors.raised_at_once(Unsupported),
        emitted_by(rule, ctx.replace(platforms=("cuda",)), operands, params) as ops,
    ):
        config = _backend_config(ops)
        warps, stages, *grid = (
            config[key].value for key in ("num_warps", "num_stages", "grid_x", "grid_y", "grid_z")
        )
        kernel = _compile(calls, config["ir"].value_bytes, warps, stages)
    launch = calls.describe(ctx, kernel, grid, params["input_output_aliases"])
    settings = {"num_warps": warps, "num_stages": stages}
    return calls.emit(ctx, operands, dataclasses.replace(launch, compiler_params=settings))


def _backend_config(ops: list[Any]) -> Any:
    targets = {
        op.attributes["call_target_name"].value: op
        for op in ops
        if "call_target_name" in op.attributes
    }
    if _CUSTOM_CALL not in targets:
        raise unsupported(f"a Pallas backend that calls {sorted(targets)}", call_site())
    return targets[_CUSTOM_CALL].attributes["mhlo.backend_config"]


def _compile(calls: PtxCalls, bytecode: bytes, warps: int, stages: int) -> Kernel:
    xla, site = _compiler(), call_site()
    if warps <= 0 or warps & (warps - 1) or stages <= 0:
        rule = "num_warps must be a power of 2 and num_stages positive"
        raise refusal("FAILED_PRECONDITION", f"{rule}, but they are {warps} and {stages}")
    with importlib.import_module("jax._src.pallas.triton.lowering")._new_ir_context():
        try:
            module = ir.Module.parse(bytecode)
        except ir.MLIRError as error:
            raise refusal("INTERNAL", f"Failed to parse Triton module: {error}") from None
        text = for_the_wheel(module, site)
    try:
        compiled = xla.compile_ir(text, calls.capability, warps, stages)
    except RuntimeError as error:
        # XLA has another version of Triton, which may well compile it.
        what = f"a kernel of JAX {jax.__version__} that Triton {xla.VERSION} cannot compile"
        raise unsupported(f"{what} ({error}; see the standard error)", site) from None
    for memory, size, most in (
        ("Shared", compiled.shared_bytes, calls.most_shared_bytes),
        ("Tensor", compiled.tensor_columns, _TENSOR_COLUMNS),
    ):
        if size > most:
            # The words are XLA's, and autotuners look for them.
            cause = f"{memory} memory size limit exceeded: requested {size}, available: {most}"
            raise refusal("RESOURCE_EXHAUSTED", cause)
    ptx, entry, scratch = compiled.ptx, compiled.entry, compiled.scratch_bytes
    return Kernel(ptx, entry, compiled.warps, 1, compiled.shared_bytes, scratch)


def _compiler() -> Any:
    try:
        importlib.import_module("triton")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        cure = (
            "Run `pip install triton`"
            if sys.platform == "linux"
            else "Triton is available only on Linux"
        )
        site = call_site()
        cause = f"the kernel called at {site} is for Pallas's Triton backend"
        message = f"{cause}, for which tilesim needs Triton. {cure}."
        raise Unsupported(message, site.file, site.line) from None
    return importlib.import_module("tilesim._triton.xla")
