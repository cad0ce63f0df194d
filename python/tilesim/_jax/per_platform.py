"""What JAX does differently for each platform."""

from collections.abc import Callable, Iterator
from typing import Any

from tilesim._jax.backends import is_host, lowering_platform
from tilesim._jax.private import conditionals, mlir
from tilesim._launch import Target

type Rule = Callable[..., Any]


def platform_rules(target: Target) -> Iterator[tuple[Any, Rule]]:
    """Primitives, each with its lowering for the CPU."""
    name = lowering_platform(target)
    yield _taking_branch(name, conditionals.platform_index_p, "platforms")
    yield _taking_branch(name, conditionals.cond_p, "branches_platforms")


def _taking_branch(name: str, primitive: Any, parameter: str) -> tuple[Any, Rule]:
    """`lax.platform_dependent` takes the target's branch where it would take the CPU's."""

    def renamed(names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return names and tuple("cpu" if one == name else one for one in names if one != "cpu")

    def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
        module = ctx.module_context
        is_for_target = tuple(module.platforms) == ("cpu",) and not is_host(module.backend)
        if is_for_target and (branches := params.get(parameter)):
            if all(names is not None and name not in names for names in branches):
                raise NotImplementedError(
                    f"lax.platform_dependent has no branch for platform {name}, and no default"
                )
            params[parameter] = tuple(map(renamed, branches))
        return mlir._lowerings[primitive].rule(ctx, *operands, **params)

    return primitive, rule
