"""Checks one operation natively, without JAX."""

import json
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from tilesim import _native

Change = TypedDict("Change", {"field": str, "from": Any, "to": Any})

Verdict = TypedDict(
    "Verdict",
    {
        "id": str | None,
        "ok": bool,
        "class": NotRequired[str],
        "message": NotRequired[str],
        "rule": NotRequired[str],
        "reason": NotRequired[str],
        "fix": NotRequired[list[Change]],
    },
)
Verdict.__doc__ = """What `check` returns: a plain dict, with the config's `"id"` and `"ok"`.

Only a refusal has the other keys: JAX's exception `"class"` and `"message"`, the name of the
`"rule"`, its `"reason"`, and the `"fix"`. That lists changes, each with a `"field"`, `"from"` and
`"to"`, which together make the config pass. It is empty if none were found.
"""


def check(config: Mapping[str, Any]) -> Verdict:
    """Says whether the copy, MMA or block spec in `config` is legal, like `tilesim check --json`.

    An illegal one gives `"ok": False`, JAX's exception `"class"` and `"message"`, the broken
    `"rule"`, its `"reason"`, and the `"fix"`, a list of changes that make the config pass.

    Raises `ValueError` if `config` is malformed. Values may be NumPy's or JAX's integers and types.
    """
    if not isinstance(config, Mapping):
        raise TypeError(f"a config is a mapping of its fields, not a {type(config).__name__}")
    verdict: Verdict = json.loads(
        _native.check(json.dumps(config, default=_plain, allow_nan=False))
    )
    return verdict


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, type):  # Such as jnp.bfloat16.
        return value.__name__
    if hasattr(value, "tolist"):  # An array or a scalar.
        return value.tolist()
    if hasattr(value, "itemsize") and hasattr(value, "name"):  # A numpy.dtype.
        return value.name
    raise ValueError(f"a config cannot hold {value!r}")
