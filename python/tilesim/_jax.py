"""The seam with JAX, and the only file that touches its private modules.

JAX's own GPU or TPU lowering is registered for the CPU. It runs to its end, with every check that
it makes, and the custom call that it emits is swapped for a callback into the emulator.
"""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import inspect
import math
import os
import threading
import types
import warnings
from collections.abc import Buffer, Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

from tilesim._ctrl_c import shield
from tilesim._findings import unsupported
from tilesim._launch import Array, Launch, MeshAxis, Site, Target
from tilesim._names import Allocation, Names, element_layout, shared_allocation

KNOWN_VERSIONS = ("0.11.1", "0.11.2", "0.12.1")
_PACKAGE = os.path.dirname(__file__) + os.sep
_GPU_KERNEL_WRAPPER = ("jax._src.pallas.mosaic_gpu.core", "kernel_body")
_CUDA_VERSION = 13000
_TPU_PARAMS = (
    "vmem_limit_bytes",
    "collective_id",
    "internal_scratch_in_bytes",
    "disable_bounds_checks",
    "disable_semaphore_checks",
    "skip_device_barrier",
    "flags",
)


def _private(module: str, *names: str) -> Any:
    """Imports a module of JAX, and makes sure that it has what we use of it."""
    try:
        imported = importlib.import_module(module)
        for name in names:
            getattr(imported, name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"tilesim cannot hook into JAX {jax.__version__}: {error}. "
            f"It works with JAX {', '.join(KNOWN_VERSIONS)}."
        ) from error
    return imported


callbacks = _private("jax._src.buffer_callback", "_buffer_callback_lowering")
dispatch = _private("jax._src.dispatch", "runtime_tokens")
ir = _private("jaxlib.mlir.ir", "loc_tracebacks", "_globals")
mlir = _private("jax._src.interpreters.mlir", "_platform_specific_lowerings", "_lowerings")
sources = _private("jax._src.source_info_util", "_exclude_paths", "_exclude_path_regex")
pallas_call = _private("jax._src.pallas.pallas_call", "pallas_call_p")
mpmd = _private("jax._src.pallas.mpmd", "_mpmd_map_mgpu_lowering", "_mpmd_map_tpu_lowering")
gpu = _private("jax.experimental.mosaic.gpu.core", "_mosaic_gpu_lowering_rule", "_kernel_to_module")
gpu_attention = _private("jax.experimental.pallas.ops.gpu.attention_mgpu", "cuda_versions")
gpu_rules = _private("jax._src.pallas.mosaic_gpu.pallas_call_registration")
gpu_lowering = _private(
    "jax._src.pallas.mosaic_gpu.lowering", "ModuleContext", "lower_jaxpr_to_mosaic_gpu"
)
gpu_dialect = _private("jax.experimental.mosaic.gpu.dialect_lowering", "wrap_transformed_memref")
gpu_launch = _private("jax.experimental.mosaic.gpu.launch_context", "LaunchContext")
helpers = _private("jax._src.pallas.helpers", "kernel")
tpu_lowering = _private("jax._src.pallas.mosaic.lowering", "jaxpr_subcomp")
tpu = _private(
    "jax._src.tpu_custom_call", "_tpu_custom_call_lowering", "_lower_mosaic_module_to_asm"
)
tpu_rules = _private(
    "jax._src.pallas.mosaic.pallas_call_registration", "pallas_call_tpu_lowering_rule"
)

# Taken once, so that an inner block never wraps the outer block's patches.
_gpu_custom_call = gpu._mosaic_gpu_lowering_rule
_build_gpu_module = gpu._kernel_to_module
_tpu_custom_call = tpu._tpu_custom_call_lowering
_serialize_tpu_module = tpu._lower_mosaic_module_to_asm
_user_context = sources.user_context
_location = mlir.source_info_to_location
_kernel = helpers.kernel
_lower_gpu_jaxpr = gpu_lowering.lower_jaxpr_to_mosaic_gpu
_lower_tpu_jaxpr = tpu_lowering.jaxpr_subcomp
_scratch_view = gpu_lowering.ModuleContext.scratch_view
_alloc_tmem = gpu_lowering.ModuleContext.alloc_tmem
_reserve_barrier = gpu_lowering.ModuleContext.reserve_barrier
_wrap_transformed = gpu_dialect.wrap_transformed_memref
_alloc_host_scratch = gpu_launch.LaunchContext._alloc_scratch
_ABSENT = property()  # Reading it raises AttributeError.
_DEVICE_FACTS = ("compute_capability", "core_count", "shared_memory_per_block_optin", "num_cores")

_patching = threading.RLock()
"""Patches hold for the whole process, so blocks must nest, which only one thread can promise."""

type Execute = Callable[[Sequence[Buffer], Sequence[Buffer]], None]


@dataclasses.dataclass(frozen=True)
class _Source:
    """What a Pallas kernel's jaxpr knows and its module does not."""

    name: str | None = None
    input_names: Sequence[str | None] = ()
    output_names: Sequence[str | None] = ()
    function_sites: Mapping[str, Site] = dataclasses.field(default_factory=dict)
    names: Names = dataclasses.field(default_factory=Names)


_source: contextvars.ContextVar[_Source | None] = contextvars.ContextVar("source", default=None)
_user_traceback: contextvars.ContextVar[Any] = contextvars.ContextVar("traceback", default=None)
"""Of the innermost equation being lowered that the user wrote."""


class Hook:
    """Passes each kernel that JAX lowers to `prepare`, and calls the result to run it."""

    def __init__(self, target: Target, prepare: Callable[[Launch], Execute]) -> None:
        self._target = target
        self._prepare = prepare
        self._tpu_modules: dict[bytes, str] = {}
        self._has_kernels = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        if jax.__version__ not in KNOWN_VERSIONS:
            warnings.warn(
                f"tilesim is tested with JAX {', '.join(KNOWN_VERSIONS)}, not {jax.__version__}",
                stacklevel=5,
            )
        with contextlib.ExitStack() as stack:
            if not _patching.acquire(blocking=False):
                raise RuntimeError("another thread has a tilesim.emulate block open")
            stack.callback(_patching.release)
            stack.callback(_clear_caches)
            for patch in self._patches():
                stack.enter_context(patch)
            _clear_caches()
            yield

    def wait_for_launches(self) -> None:
        """Waits even for computations whose results the program has dropped."""
        if not self._has_kernels:
            return
        # A CPU device runs computations in the order of their dispatch.
        with jax.core.eval_context(), jax.set_mesh(None), jax.transfer_guard("allow"):
            for device in jax.local_devices(backend="cpu"):
                _marker(jax.device_put(np.int32(0), device)).block_until_ready()
        _drop_failed_tokens()

    def _patches(self) -> Iterator[contextlib.AbstractContextManager[Any]]:
        facts: dict[str, Any] = dict.fromkeys(_DEVICE_FACTS, _ABSENT) | dict(self._target.device)
        yield mock.patch.multiple(jax.Device, create=True, **facts)
        yield mock.patch.object(sources, "_exclude_paths", [*sources._exclude_paths, _PACKAGE])
        yield mock.patch.object(sources, "user_context", _tracking_user_context)
        yield mock.patch.object(mlir, "source_info_to_location", _inherited_location)
        if self._target.family == "GPU":
            cuda = types.SimpleNamespace(cuda_runtime_get_version=lambda: _CUDA_VERSION)
            yield mock.patch.object(gpu_attention, "cuda_versions", cuda)
        yield mock.patch.object(gpu, "_kernel_to_module", _build_gpu_module_with_lines)
        yield mock.patch.object(gpu, "_mosaic_gpu_lowering_rule", self._gpu_kernel)
        yield mock.patch.object(tpu, "_lower_mosaic_module_to_asm", self._keep_tpu_module)
        yield mock.patch.object(tpu, "_tpu_custom_call_lowering", self._tpu_kernel)
        yield from _naming_patches()
        yield _on_cpu(gpu.mosaic_gpu_p, self._gpu_kernel)
        yield _on_cpu(tpu.tpu_custom_call_p, self._tpu_kernel)
        yield _on_cpu(pallas_call.pallas_call_p, self._pallas_call)
        yield _on_cpu(mpmd.mpmd_map_p, self._mpmd_map)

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
            raise unsupported("Pallas's Triton backend, which this call selects", _call_site())
        grid = params["grid_mapping"]
        sites = {
            f"transform_{index}": _definition_site(block.index_map_jaxpr.jaxpr)
            for index, block in enumerate(grid.block_mappings)
        }
        with _lowering(ctx, params["jaxpr"], params["name"], grid.num_dynamic_grid_bounds, sites):
            return rule(ctx, *operands, **params)

    def _mpmd_map(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        if params["interpret"]:
            return mlir._lowerings[mpmd.mpmd_map_p].rule(ctx, *operands, **params)
        self._require_family_of(params["compiler_params"], *params["meshes"])
        is_gpu = self._target.family == "GPU"
        rule = mpmd._mpmd_map_mgpu_lowering if is_gpu else mpmd._mpmd_map_tpu_lowering
        with _lowering(ctx, params["jaxprs"][0], params["name"], 0, {}):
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
                f"the kernel called at {_call_site()} is for a {family}, "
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
        settings = {key: params.get(key) for key in ("collective_id", "skip_device_barrier")}
        return self._emit(ctx, operands, name, _generic_text(module), aliases, settings)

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
            raise unsupported("a TPU module serialised outside this `emulate` block", _call_site())
        settings = {key: getattr(config, key, None) for key in _TPU_PARAMS}
        name = params["kernel_name"] or "kernel"
        return self._emit(ctx, operands, name, module, params["input_output_aliases"], settings)

    def _emit(
        self,
        ctx: Any,
        operands: Sequence[Any],
        name: str,
        module: str,
        aliases: Sequence[tuple[int, int]],
        settings: Mapping[str, Any],
    ) -> Any:
        source = _source.get() or _Source()
        axis_context = ctx.module_context.axis_context
        mesh = axis_context.mesh.shape if hasattr(axis_context, "mesh") else {}
        launch = Launch(
            target=self._target.name,
            name=source.name or name,
            module=module,
            inputs=_arrays(ctx.avals_in, source.input_names),
            outputs=_arrays(ctx.avals_out, source.output_names),
            aliases=tuple(aliases),
            call_site=_call_site(),
            function_sites=source.function_sites,
            compiler_params={key: value for key, value in settings.items() if value is not None},
            mesh=tuple(MeshAxis(str(axis), size) for axis, size in mesh.items()),
            scratch=source.names.scratch(),
        )
        execute = self._prepare(launch)
        self._has_kernels = True
        aliased = dict(aliases)

        def callback(_: Any, outputs: Sequence[Any], *inputs: Any) -> None:
            input_bytes = [b"" if i in aliased else _bytes(x) for i, x in enumerate(inputs)]
            execute(input_bytes, [_bytes(x) for x in outputs])

        results = callbacks._buffer_callback_lowering(
            ctx,
            *operands,
            callback=callback,
            in_tree=jax.tree.structure(((0,) * len(operands), {})),
            out_tree=jax.tree.structure([0] * len(ctx.avals_out)),
            # Any kernel may print or fail, but XLA cannot partition a call with side effects.
            has_side_effect=getattr(axis_context, "num_devices", 1) == 1,
            input_output_aliases=launch.aliases,
            command_buffer_compatible=False,
        )
        # XLA would turn a KeyboardInterrupt that is raised in a callback into its own error.
        shield(ctx.module_context.host_callbacks[-1])
        return results


@jax.jit
def _marker(value: jax.Array) -> jax.Array:
    return value + 1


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
                if _PACKAGE in str(error):
                    del tokens[key]


@contextlib.contextmanager
def _on_cpu(primitive: Any, rule: Callable[..., Any]) -> Iterator[None]:
    """Touches one entry only: modules imported meanwhile register rules of their own."""
    rules = mlir._platform_specific_lowerings["cpu"]
    previous = rules.get(primitive)
    mlir.register_lowering(primitive, rule, platform="cpu")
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
    scratch = ir.Module.create()
    try:
        with ir.InsertionPoint(scratch.body):
            rule(ctx, *operands, **params)
    finally:
        for op in reversed(list(scratch.body)):
            op.erase()


def _generic_text(module: Any) -> str:
    return str(module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True))


def _build_gpu_module_with_lines(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Plain Mosaic GPU gives its operations no locations, so MLIR reads them off the stack."""

    @functools.wraps(body)
    def located_body(*body_args: Any) -> Any:
        with ir.loc_tracebacks(max_depth=1):
            return body(*body_args)

    for path in sources._exclude_paths:
        ir._globals.register_traceback_file_exclusion(path)
    ir._globals.register_traceback_file_exclusion(os.path.dirname(os.path.dirname(ir.__file__)))
    return _build_gpu_module(located_body, *args, **kwargs)


@contextlib.contextmanager
def _lowering(
    ctx: Any, jaxpr: Any, name: str | None, grid_bounds: int, sites: Mapping[str, Site]
) -> Iterator[None]:
    """Tells `_emit` about the jaxpr whose lowering is about to call it."""
    names = [None] * grid_bounds + [argument or None for argument in _argument_names(jaxpr)]
    inputs, outputs = len(ctx.avals_in), len(ctx.avals_out)
    name = name or jaxpr.debug_info.func_name
    token = _source.set(_Source(name, names[:inputs], names[inputs : inputs + outputs], sites))
    try:
        yield
    finally:
        _source.reset(token)


def _argument_names(jaxpr: Any) -> Sequence[str]:
    # To pass references in, `mpmd_map` traces a wrapper of its own under the user's file and line.
    is_wrapper = jaxpr.debug_info.traced_for.startswith("mpmd_map_")
    names = jaxpr.debug_info.arg_names if _is_users(jaxpr) and not is_wrapper else None
    return names if names and len(names) == len(jaxpr.invars) else ()


def _naming_patches() -> Iterator[contextlib.AbstractContextManager[Any]]:
    """They let findings use the user's names and lines, and change nothing that a kernel does."""
    yield mock.patch.object(helpers, "kernel", _kernel_with_names)
    yield mock.patch.object(tpu_lowering, "jaxpr_subcomp", _lower_tpu_jaxpr_with_names)
    yield mock.patch.object(gpu_lowering, "lower_jaxpr_to_mosaic_gpu", _lower_gpu_jaxpr_with_names)
    yield mock.patch.object(gpu_dialect, "wrap_transformed_memref", _note_transforms)
    yield mock.patch.object(gpu_launch.LaunchContext, "_alloc_scratch", _locate_tensor_map)
    yield mock.patch.multiple(
        gpu_lowering.ModuleContext,
        scratch_view=_noted_scratch_view,
        alloc_tmem=_noted_tmem,
        reserve_barrier=_noted_barrier,
    )


def _names() -> Names:
    return (_source.get() or _Source()).names


def _kernel_with_names(body: Any, *args: Any, **kwargs: Any) -> Any:
    """`plgpu.kernel` hides the user's function in one of its own, which takes `*refs`."""
    if inspect.isfunction(body) and (body.__module__, body.__name__) == _GPU_KERNEL_WRAPPER:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            hidden = inspect.getclosurevars(body).nonlocals["body"]
            # The scratch arguments come later, so they must be optional.
            parameters = [
                one if one.kind == one.VAR_POSITIONAL else one.replace(default=None)
                for one in inspect.signature(hidden).parameters.values()
                if one.kind <= one.VAR_POSITIONAL
            ]
            vars(body).update(__signature__=inspect.Signature(parameters), __wrapped__=hidden)
    return _kernel(body, *args, **kwargs)


def _lower_tpu_jaxpr_with_names(ctx: Any, jaxpr: Any, *args: Any) -> Any:
    for name, ref in zip(_argument_names(jaxpr), args, strict=False):
        op = _definition(ref)
        if name and op is not None and op.name in ("memref.alloca", "tpu.sem_alloc"):
            op.location = ir.Location.name(f"ref {name}", op.location)
    return _lower_tpu_jaxpr(ctx, jaxpr, *args)


def _lower_gpu_jaxpr_with_names(
    module: Any, launch: Any, jaxpr: Any, args: Sequence[Any], consts: Sequence[Any] = ()
) -> Any:
    names = _names()
    names.bind(_argument_names(jaxpr), args)
    variables = map(id, [*jaxpr.constvars, *jaxpr.invars])
    refs = dict(zip(variables, [*consts, *args], strict=False))
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("copy_gmem_to_smem", "copy_smem_to_gmem"):
            ends = [refs.get(id(variable)) for variable in equation.invars[:2]]
            names.note_copy(*(ends if equation.primitive.name.endswith("smem") else ends[::-1]))
    return _lower_gpu_jaxpr(module, launch, jaxpr, args, consts)


@contextlib.contextmanager
def _noted_scratch_view(module: Any, struct: Any, **options: Any) -> Iterator[Any]:
    start, bits = module.smem_used_bytes, jax.dtypes.itemsize_bits(struct.dtype)
    allocation = shared_allocation(start, struct.shape, bits, options.get("transforms"))
    with _scratch_view(module, struct, **options) as ref, _names().scope(ref, allocation):
        yield ref


@contextlib.contextmanager
def _noted_tmem(module: Any, struct: Any, **options: Any) -> Iterator[Any]:
    start = module.tmem_used_cols
    with _alloc_tmem(module, struct, **options) as ref:
        # Pallas allocates once, so its columns count from the first.
        allocation = Allocation("tensor", start, module.tmem_used_cols - start)
        packing = options["layout"].vector_length
        if (
            options.get("transforms") == ()
            and options["layout"] == gpu_lowering.tcgen05.tmem_default_layout(packing)
            and struct.shape == (gpu_lowering.tcgen05.TMEM_ROWS, allocation.size * packing)
        ):
            allocation.layout = element_layout(struct.shape, 32 // packing)
        with _names().scope(ref, allocation):
            yield ref


@contextlib.contextmanager
def _noted_barrier(module: Any, barrier: Any) -> Iterator[Any]:
    with _reserve_barrier(module, barrier) as ref, contextlib.ExitStack() as stack:
        inner = getattr(ref, "barrier", ref)
        op = _definition(getattr(getattr(inner, "barrier_ref", inner), "base_address", None))
        while op is not None and (start := _view_start(op)) is None:
            op = _definition(op.operands[0]) if len(op.operands) else None
        if op is not None and start is not None:
            allocation = shared_allocation(start, (barrier.num_barriers,), 64, ())
            stack.enter_context(_names().scope(ref, allocation))
        yield ref


def _note_transforms(view: Any, logical_type: Any, transforms: Any) -> Any:
    if (op := _definition(view)) is not None and (start := _view_start(op)) is not None:
        _names().rearrange(start, logical_type.shape, transforms)
    return _wrap_transformed(view, logical_type, transforms)


def _definition(value: object) -> Any:
    owner = value.owner if isinstance(value, ir.Value) else None
    return getattr(owner, "operation", None)


def _view_start(op: Any) -> int | None:
    """The byte of dynamic shared memory at which `op` starts a buffer, if it does."""
    if op.name == "mosaic_gpu.slice_smem":
        return int(op.attributes["offset"].value)
    shift = _definition(op.operands[1]) if op.name == "memref.view" else None
    is_constant = shift is not None and shift.name == "arith.constant"
    return int(shift.attributes["value"].value) if shift is not None and is_constant else None


def _locate_tensor_map(launch: Any, *args: Any, host_init: Any = None, **options: Any) -> Any:
    """Puts the host code that builds a tensor map on the line of the first copy that uses it."""

    def located_init(host_pointer: Any) -> None:
        with location:
            host_init(host_pointer)

    if host_init is not None:
        options["host_init"] = located_init
    pointer = _alloc_host_scratch(launch, *args, **options)
    location = pointer.owner.location
    return pointer


@contextlib.contextmanager
def _tracking_user_context(traceback: Any, **options: Any) -> Iterator[None]:
    """JAX cuts an equation's traceback off at its jaxpr, so those of its helpers have no line."""
    is_users = sources.user_frame(traceback) is not None
    token = _user_traceback.set(traceback if is_users else _user_traceback.get())
    try:
        with _user_context(traceback, **options):
            yield
    finally:
        _user_traceback.reset(token)


def _inherited_location(ctx: Any, primitive: Any, name_stack: Any, traceback: Any) -> Any:
    """Puts what helpers such as `emit_pipeline` add to a kernel on the line that calls them."""
    if _source.get() is not None and traceback is not None and not sources.user_frame(traceback):
        traceback = _user_traceback.get() or traceback
    return _location(ctx, primitive, name_stack, traceback)


def _call_site() -> Site:
    # A kernel that is itself the jitted function is called by the line that is now running.
    frame = sources.user_frame(_user_traceback.get() or sources.Traceback.get_traceback())
    return Site() if frame is None else Site(frame.file_name, frame.start_line, frame.start_column)


def _definition_site(jaxpr: Any) -> Site:
    """Where the user wrote a traced function; the kernel's call if it is one of JAX's own."""
    info = jaxpr.debug_info
    return Site(info.func_filename, info.func_lineno) if _is_users(jaxpr) else _call_site()


def _is_users(jaxpr: Any) -> bool:
    file = jaxpr.debug_info.func_filename
    return bool(file and sources.is_user_filename(file))


def _arrays(avals: Sequence[Any], names: Sequence[str | None]) -> tuple[Array, ...]:
    arrays = []
    for index, aval in enumerate(avals):
        space = aval.memory_space
        pinned = None if space in (None, jax.memory.Space.Device) else str(space)
        name = names[index] if index < len(names) else None
        arrays.append(Array(str(aval.dtype), tuple(aval.shape), name, pinned))
    return tuple(arrays)


def _bytes(buffer: Any) -> memoryview:
    """XLA's own memory. NumPy claims a byte for each element even if they are packed."""
    array = np.asarray(buffer)
    size = math.ceil(array.size * jax.dtypes.itemsize_bits(array.dtype) / 8)
    return array.reshape(-1).view(np.uint8)[:size].data
