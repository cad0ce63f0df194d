"""JAX's private modules, each checked for what tilesim uses of it."""

import importlib
from typing import Any

import jax

KNOWN_VERSIONS = ("0.11.1", "0.11.2", "0.12.1", "0.12.2")
_INSTALL = f"`pip install 'tilesim[jax]' jax=={KNOWN_VERSIONS[-1]}`"

if jax.__version_info__ < tuple(map(int, KNOWN_VERSIONS[0].split("."))):
    raise ImportError(
        f"tilesim needs JAX {KNOWN_VERSIONS[0]} or later, but this is {jax.__version__}. "
        f"Run {_INSTALL}."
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
            f"It works with JAX {', '.join(KNOWN_VERSIONS)}; run {_INSTALL}."
        ) from error
    return imported


bridge = _private(
    "jax._src.xla_bridge", "_backends", "_get_backend_uncached", "canonicalize_platform"
)
conditionals = _private("jax._src.lax.control_flow.conditionals", "cond_p", "platform_index_p")
callbacks = _private("jax._src.buffer_callback", "_buffer_callback_lowering")
compiler = _private("jax._src.compiler", "get_compile_options")
cudnn = _private("jax._src.cudnn.fused_attention_stablehlo", "check_cudnn_version")
exports = _private("jax._src.export._export", "default_export_platform", "call_exported_p")
parallel = _private("jax._src.lax.parallel", "ragged_all_to_all_p")
config = _private("jax._src.config", "include_full_tracebacks_in_locations")
dispatch = _private("jax._src.dispatch", "runtime_tokens", "should_tuple_args")
hlo = _private("jaxlib.mlir.dialects.stablehlo", "partition_id")
ir = _private("jaxlib.mlir.ir", "loc_tracebacks", "NameLoc", "_globals")
lax = _private("jax._src.lax.lax", "empty_p")
libraries = _private("jax._src.lib", "cuda_versions")
mesh_utils = _private("jax._src.mesh_utils", "_get_physical_tpu_mesh")
meshes = _private(
    "jax._src.mesh", "abstract_device_from", "empty_abstract_mesh", "get_concrete_mesh"
)
mlir = _private(
    "jax._src.interpreters.mlir",
    "_platform_specific_lowerings",
    "_lowerings",
    "lower_jaxpr_to_module",
    "get_canonical_source_file",
)
sdy = _private(
    "jaxlib.mlir.dialects.sdy", "ManualAxesAttr", "TensorShardingAttr", "TensorShardingPerValueAttr"
)
sources = _private(
    "jax._src.source_info_util", "_exclude_paths", "_exclude_path_regex", "raw_frame_to_frame"
)
pjit = _private("jax._src.pjit", "jit_p")
pxla = _private("jax._src.interpreters.pxla", "ExecuteReplicated", "lower_sharding_computation")
xla_client = _private("jaxlib.xla_client", "Client", "make_cpu_client")
pallas_call = _private("jax._src.pallas.pallas_call", "pallas_call_p")
mpmd = _private("jax._src.pallas.mpmd", "_mpmd_map_mgpu_lowering", "_mpmd_map_tpu_lowering")
gpu = _private(
    "jax.experimental.mosaic.gpu.core",
    "_mosaic_gpu_lowering_rule",
    "_kernel_to_module",
    "_has_communication",
)
gpu_rules = _private("jax._src.pallas.mosaic_gpu.pallas_call_registration")
gpu_lowering = _private(
    "jax._src.pallas.mosaic_gpu.lowering",
    "ModuleContext",
    "_ensure_ir_value",
    "lower_jaxpr_to_mosaic_gpu",
    "llvm_dialect",
    "mosaic_lowering_rules",
    "primitives",
)
gpu_dialect = _private("jax.experimental.mosaic.gpu.dialect_lowering", "wrap_transformed_memref")
gpu_launch = _private(
    "jax.experimental.mosaic.gpu.launch_context",
    "LaunchContext",
    "AsyncCopyImplementation",
    "TileTransform",
    "TransposeTransform",
    "arith",
    "utils",
)
helpers = _private("jax._src.pallas.helpers", "kernel")
tpu_errors = _private("jax._src.pallas.mosaic.error_handling", "MosaicError")
tpu_info = _private("jax.experimental.pallas.tpu", "get_tpu_info")
tpu_lowering = _private("jax._src.pallas.mosaic.lowering", "jaxpr_subcomp")
tpu = _private(
    "jax._src.tpu_custom_call", "_tpu_custom_call_lowering", "_lower_mosaic_module_to_asm"
)
tpu_rules = _private(
    "jax._src.pallas.mosaic.pallas_call_registration", "pallas_call_tpu_lowering_rule"
)
