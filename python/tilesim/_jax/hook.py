"""Swaps JAX's kernels for calls into the emulator.

JAX's own GPU or TPU lowering is registered for the CPU. It runs to its end, with every check that
it makes, and the custom call that it emits is swapped for a callback.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

from tilesim._device import Device
from tilesim._findings import Unsupported, unsupported
from tilesim._imports import when_imported
from tilesim._jax import callback, pallas_triton, precision
from tilesim._jax.backends import Backends, clients
from tilesim._jax.devices import device_patches
from tilesim._jax.kernels import Kernels
from tilesim._jax.lines import (
    PACKAGE,
    call_site,
    definition_site,
    excluding,
    line_patches,
    lowering,
)
from tilesim._jax.meetings import meeting_patches
from tilesim._jax.multiples import multiple_patches
from tilesim._jax.naming import naming_patches
from tilesim._jax.per_platform import platform_patches, platform_rules
from tilesim._jax.private import (
    KNOWN_VERSIONS,
    dispatch,
    gpu,
    gpu_rules,
    lax,
    mlir,
    mpmd,
    pallas_call,
    sources,
    tpu,
    tpu_rules,
)
from tilesim._jax.ptx_calls import PtxCalls, emitted_by
from tilesim._jax.tensor_dots import lower_dot
from tilesim._jax.unwritten import eager_empty, lower_empty

_TPU_PARAMS = (
    "vmem_limit_bytes",
    "collective_id",
    "internal_scratch_in_bytes",
    "disable_bounds_checks",
    "disable_semaphore_checks",
    "skip_device_barrier",
    "flags",
)

# Taken once, so that an inner block never wraps the outer block's patches.
_gpu_custom_call = gpu._mosaic_gpu_lowering_rule
_tpu_custom_call = tpu._tpu_custom_call_lowering
_serialize_tpu_module = tpu._lower_mosaic_module_to_asm


class Hook:
    """Passes each kernel that JAX lowers to a device."""

    def __init__(self, device: Device) -> None:
        self._target, self._kernels = device.target, Kernels(device)
        # A chip would raise the other errors too, so a fallback may deal with them.
        self._prepare = device.errors.raised_at_once(Unsupported)(self._kernels.prepare)
        self._backends = Backends(device.target, device.gpus.asked)
        self._lower_empty = functools.partial(lower_empty, device.native)
        self._tpu_modules: dict[bytes, str] = {}
        self._ptx_calls = PtxCalls(device, self._prepare, self._kernels.world)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        if jax.__version__ not in KNOWN_VERSIONS:
            warnings.warn(
                f"tilesim is tested with JAX {', '.join(KNOWN_VERSIONS)}, not {jax.__version__}",
                skip_file_prefixes=(PACKAGE, contextlib.__file__.removesuffix(".py")),
            )
        with contextlib.ExitStack() as stack:
            stack.callback(self._kernels.end)
            stack.callback(_clear_caches)
            for patch in self._patches():
                stack.enter_context(patch)
            if self._target.family == "GPU":
                when_imported("jax_triton", lambda: self._install_jax_triton(stack), stack)
            _clear_caches()
            yield

    def wait_for_launches(self) -> None:
        """Waits even for computations whose results the program has dropped."""
        if not self._kernels:
            return
        # A CPU device runs computations in the order of their dispatch.
        with jax.core.eval_context(), jax.set_mesh(None), jax.transfer_guard("allow"):
            for client in clients():
                _marker(*client.local_devices())(np.int32(0)).block_until_ready()
        _drop_failed_tokens()

    def _patches(self) -> Iterator[contextlib.AbstractContextManager[Any]]:
        yield from self._backends.patches()
        yield from device_patches(self._target)
        yield from platform_patches(self._target)
        yield from (_on_cpu(*pair) for pair in platform_rules(self._target))
        if self._target.family == "GPU":
            yield _on_cpu(jax.lax.dot_general_p, functools.partial(lower_dot, self._target))
        else:
            yield _on_cpu(jax.lax.dot_general_p, precision.dot_general)
        yield mock.patch.object(gpu, "_mosaic_gpu_lowering_rule", self._gpu_kernel)
        yield mock.patch.object(tpu, "_lower_mosaic_module_to_asm", self._keep_tpu_module)
        yield mock.patch.object(tpu, "_tpu_custom_call_lowering", self._tpu_kernel)
        yield from meeting_patches()
        yield from line_patches()
        yield from naming_patches()
        yield from multiple_patches()
        yield mock.patch.object(lax.empty_p, "impl", eager_empty())
        yield _on_cpu(lax.empty_p, self._lower_empty)
        yield _on_cpu(gpu.mosaic_gpu_p, self._gpu_kernel)
        yield _on_cpu(tpu.tpu_custom_call_p, self._tpu_kernel)
        yield _on_cpu(pallas_call.pallas_call_p, self._pallas_call)
        yield _on_cpu(mpmd.mpmd_map_p, self._mpmd_map)

    def _install_jax_triton(self, undo: contextlib.ExitStack) -> None:
        from tilesim._jax import triton_call

        rule = functools.partial(triton_call.lower, self._ptx_calls)
        undo.enter_context(_on_cpu(triton_call.PRIMITIVE, rule))
        undo.enter_context(excluding(triton_call.PACKAGE))
        _clear_caches()

    def _pallas_call(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        if params["interpret"]:
            return mlir._lowerings[pallas_call.pallas_call_p].rule(ctx, *operands, **params)
        spaces = [getattr(ref.aval, "memory_space", None) for ref in params["jaxpr"].invars]
        self._require_family_of(params["compiler_params"], *spaces)
        if self._target.family == "TPU":
            rule = tpu_rules.pallas_call_tpu_lowering_rule
        elif _is_for_mosaic_gpu(params["compiler_params"]):
            rule = gpu_rules.pallas_call_lowering
        else:
            rule = functools.partial(pallas_triton.lower, self._ptx_calls)
        grid = params["grid_mapping"]
        sites = {
            f"transform_{index}": definition_site(block.index_map_jaxpr.jaxpr)
            for index, block in enumerate(grid.block_mappings)
        }
        with lowering(ctx, params["jaxpr"], params["name"], grid.num_dynamic_grid_bounds, sites):
            return rule(ctx, *operands, **params)

    def _mpmd_map(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        if params["interpret"]:
            return mlir._lowerings[mpmd.mpmd_map_p].rule(ctx, *operands, **params)
        self._require_family_of(params["compiler_params"], *params["meshes"])
        is_gpu = self._target.family == "GPU"
        rule = mpmd._mpmd_map_mgpu_lowering if is_gpu else mpmd._mpmd_map_tpu_lowering
        with lowering(ctx, params["jaxprs"][0], params["name"], 0, {}):
            return rule(ctx, *operands, **params)

    def _require_family_of(self, *settings: object) -> None:
        for setting in settings:
            if (module := type(setting).__module__).startswith("jax._src.pallas.mosaic."):
                self._require_family("TPU")
            elif module.startswith(("jax._src.pallas.mosaic_gpu.", "jax._src.pallas.triton.")):
                self._require_family("GPU")

    def _require_family(self, family: str) -> None:
        if family != self._target.family:
            raise ValueError(
                f"the kernel called at {call_site()} is for a {family}, "
                f"but tilesim is emulating {self._target.name}, a {self._target.family}"
            )

    def _gpu_kernel(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        if not _is_for_cpu(ctx):
            return _gpu_custom_call(ctx, *operands, **params)
        self._require_family("GPU")
        with mock.patch.dict(gpu.KNOWN_KERNELS):
            _check_only(_gpu_custom_call, ctx, operands, params)
        # In-out arrays are the last operands and the last results.
        inouts = range(-len(params["inout_types"]), 0)
        aliases = [(len(operands) + i, len(ctx.avals_out) + i) for i in inouts]
        aliases += params.get("input_output_aliases", ())
        module = params["module"]
        name = next(
            op.attributes["sym_name"].value.removesuffix("_mosaic_gpu")
            for op in reversed(list(module.body))
            if op.operation.name == "func.func"
        )
        settings = {
            key: _plain(params.get(key)) for key in ("collective_id", "skip_device_barrier")
        }
        text, communicates = _generic_text(module), gpu._has_communication(module)
        return self._emit(ctx, operands, name, text, aliases, settings, communicates)

    def _keep_tpu_module(self, module: Any, **options: Any) -> Any:
        serialized = _serialize_tpu_module(module, **options)
        self._tpu_modules[serialized[0]] = _generic_text(module)
        return serialized

    def _tpu_kernel(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        if not _is_for_cpu(ctx):
            return _tpu_custom_call(ctx, *operands, **params)
        self._require_family("TPU")
        _check_only(_tpu_custom_call, ctx, operands, params)
        config = params["config"]
        if (module := self._tpu_modules.get(config.lowered_module_asm)) is None:
            raise unsupported("a TPU module serialised outside this `emulate` block", call_site())
        settings = {key: _plain(getattr(config, key, None)) for key in _TPU_PARAMS}
        if getattr(getattr(config, "tiling", None), "name", None) == "SPARSE_CORE":
            settings["tiling"] = "SPARSE_CORE"
        name = params["kernel_name"] or "kernel"
        aliases, communicates = params["input_output_aliases"], config.has_communication
        pinned = config.input_memory_spaces or (), config.output_memory_spaces or ()
        return self._emit(ctx, operands, name, module, aliases, settings, communicates, pinned)

    def _emit(
        self,
        ctx: Any,
        operands: Sequence[Any],
        name: str,
        module: str,
        aliases: Sequence[tuple[int, int]],
        settings: Mapping[str, Any],
        communicates: bool,
        pinned: callback.Pinned = ((), ()),
    ) -> Any:
        launch = callback.describe(
            ctx,
            self._target,
            name,
            module,
            aliases,
            settings,
            communicates=communicates,
            pinned=pinned,
        )
        execute = self._prepare(launch)
        return callback.emit(ctx, operands, launch, execute, self._kernels.world)


@functools.lru_cache(maxsize=8)
def _marker(*devices: Any) -> jax.stages.Compiled:
    """A computation on all of them. JAX's own caches would lose it at each block's end."""
    everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, ("all",)), jax.P())
    add_one = jax.jit(lambda value: value + 1, in_shardings=everywhere, out_shardings=everywhere)
    return add_one.lower(np.int32(0)).compile()


def _plain(setting: Any) -> Any:
    """As JSON can hold it. JAX keeps mappings frozen, and lets NumPy's scalars through."""
    if isinstance(setting, Mapping):
        return {str(key): _plain(value) for key, value in setting.items()}
    if isinstance(setting, np.generic):
        return _plain(setting.item())
    is_plain = isinstance(setting, int | str | None)
    return (
        setting
        if is_plain or (isinstance(setting, float) and np.isfinite(setting))
        else str(setting)
    )


def _clear_caches() -> None:
    jax.clear_caches()
    sources._exclude_path_regex.cache_clear()
    sources.is_user_filename.cache_clear()
    sources.user_frame.cache_clear()


def _drop_failed_tokens() -> None:
    """JAX would raise a failed launch's error again at each later effect, and at exit."""
    ordered = dispatch.runtime_tokens.current_tokens
    for tokens in (ordered, dispatch.runtime_tokens.output_runtime_tokens):
        for key, token in list(tokens.items()):
            try:
                token.block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                if PACKAGE in str(error):
                    del tokens[key]


@contextlib.contextmanager
def _on_cpu(primitive: Any, rule: Callable[..., Any]) -> Iterator[None]:
    """Touches one entry only: modules imported meanwhile register rules of their own."""
    rules = mlir._platform_specific_lowerings["cpu"]
    previous = rules.get(primitive)
    # A kernel's rule records the line of its call.
    is_cacheable = primitive is jax.lax.dot_general_p
    mlir.register_lowering(primitive, rule, platform="cpu", cacheable=is_cacheable)
    try:
        yield
    finally:
        del rules[primitive]
        if previous is not None:
            rules[primitive] = previous


def _is_for_cpu(ctx: Any) -> bool:
    return tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)


def _is_for_mosaic_gpu(compiler_params: object) -> bool:
    """Whether JAX would give a `pallas_call` to Mosaic GPU, which it did until 0.12."""
    if not hasattr(gpu_rules, "pallas_call_lowering"):
        return False
    if compiler_params is None:
        return bool(getattr(jax.config, "jax_pallas_use_mosaic_gpu", False))
    return isinstance(compiler_params, gpu_rules.gpu_core.CompilerParams)


def _check_only(
    rule: Callable[..., Any], ctx: Any, operands: Sequence[Any], params: Mapping[str, Any]
) -> None:
    """Runs a lowering rule for the errors that it raises, and drops what it emits."""
    with emitted_by(rule, ctx, operands, params):
        pass


def _generic_text(module: Any) -> str:
    return str(module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True))
