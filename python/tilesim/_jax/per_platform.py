"""What JAX does differently for each platform."""

import contextlib
import dataclasses
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

from tilesim._findings import unsupported
from tilesim._jax.backends import CUDA_VERSION, Patch, is_host, lowering_platform
from tilesim._jax.lines import call_site
from tilesim._jax.private import compiler, conditionals, cudnn, exports, libraries, mlir, parallel
from tilesim._launch import Target

type Rule = Callable[..., Any]

_CUDA = types.SimpleNamespace(
    cuda_runtime_get_version=lambda: CUDA_VERSION, cuda_supports_multicast=lambda _: True
)
_ASK_FOR_CUDA = ("jax._src.test_util", "jax.experimental.pallas.ops.gpu.attention_mgpu")
_TPU_OPTION = re.compile("xla_(tpu|mosaic|jf|sc|msa)_")
_PORTABLE_CALLS = {"Sharding", "shape_assertion"}
_KERNEL_CALL = re.compile("tpu_custom_call|mosaic_gpu|triton")

# Taken once, so that an inner block never wraps the outer block's patches.
_compile_options = compiler.get_compile_options


def platform_patches(target: Target) -> Iterator[Patch]:
    # What is exported here has to run here.
    yield mock.patch.object(exports, "default_export_platform", lambda: "cpu")
    if target.family == "GPU":
        yield _cuda_versions()
        yield mock.patch.object(cudnn, "check_cudnn_version", _refusing("cuDNN's attention"))
    else:
        yield mock.patch.object(compiler, "get_compile_options", _without_tpu_options)


def platform_rules(target: Target) -> Iterator[tuple[Any, Rule]]:
    """Primitives, each with its lowering for the CPU."""
    name, rules = lowering_platform(target), mlir._platform_specific_lowerings
    for primitive in rules[name].keys() - rules["cpu"].keys() - mlir._lowerings.keys():
        yield primitive, _refusing(f"`{primitive.name}`, which XLA lacks on a CPU")
    yield parallel.ragged_all_to_all_p, _refusing("`ragged_all_to_all`, which XLA lacks on a CPU")
    yield _taking_branch(name, conditionals.platform_index_p, "platforms")
    yield _taking_branch(name, conditionals.cond_p, "branches_platforms")
    yield exports.call_exported_p, _calling_export(name)


def _refusing(what: str) -> Rule:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise unsupported(what, call_site())

    return refuse


def _is_for_target(ctx: Any) -> bool:
    module = ctx.module_context
    return tuple(module.platforms) == ("cpu",) and not is_host(module.backend)


def _taking_branch(name: str, primitive: Any, parameter: str) -> tuple[Any, Rule]:
    """`lax.platform_dependent` takes the target's branch where it would take the CPU's."""

    def renamed(names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return names and tuple("cpu" if one == name else one for one in names if one != "cpu")

    def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
        if _is_for_target(ctx) and (branches := params.get(parameter)):
            if all(names is not None and name not in names for names in branches):
                raise NotImplementedError(
                    f"lax.platform_dependent has no branch for platform {name}, and no default"
                )
            params[parameter] = tuple(map(renamed, branches))
        return mlir._lowerings[primitive].rule(ctx, *operands, **params)

    return primitive, rule


def _calling_export(name: str) -> Rule:
    """What was exported for the target runs on a CPU too, unless it needs the chip's runtime."""

    def rule(ctx: Any, *operands: Any, exported: Any) -> Any:
        if _is_for_target(ctx) and name in exported.platforms:
            calls = set(re.findall(r'custom_call @"?([\w.$-]+)', exported.mlir_module()))
            if not (calls := calls - _PORTABLE_CALLS):
                swapped = [{name: "cpu", "cpu": name}.get(one, one) for one in exported.platforms]
                exported = dataclasses.replace(exported, platforms=tuple(swapped))
            elif "cpu" not in exported.platforms or any(map(_KERNEL_CALL.search, calls)):
                what = f"a function that was exported for {name}, and calls `{min(calls)}`"
                raise unsupported(what, call_site())
        return mlir._lowerings[exports.call_exported_p].rule(ctx, *operands, exported=exported)

    return rule


def _without_tpu_options(*args: Any, **settings: Any) -> Any:
    """The CPU's compiler refuses the options of a TPU's."""
    if options := settings.get("env_options_overrides"):
        kept = {key: value for key, value in options.items() if not _TPU_OPTION.match(key)}
        settings["env_options_overrides"] = kept
    return _compile_options(*args, **settings)


@contextlib.contextmanager
def _cuda_versions() -> Iterator[None]:
    """Modules import it by name, some before the block and some inside it."""

    def bind(versions: object) -> None:
        for module in (libraries, *filter(None, map(sys.modules.get, _ASK_FOR_CUDA))):
            vars(module)["cuda_versions"] = versions

    previous = libraries.cuda_versions
    bind(_CUDA)
    try:
        yield
    finally:
        bind(previous)
