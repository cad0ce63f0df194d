"""Makes the module of Pallas's Triton backend into text that Triton's wheel takes."""

from collections.abc import Iterator
from typing import Any

from tilesim._jax.private import ir
from tilesim._launch import Site

_NO_HINT = 1
"""As both `CacheModifier` and `EvictionPolicy` number it."""
_TF32 = 0
"""As `InputPrecision` numbers it."""


def for_the_wheel(module: Any, call: Site) -> str:
    """Changes the module. `call` is the place of whatever has no line of its own."""
    home = ir.Location.file(call.file, call.line, 0)
    for op in list(_operations(module.operation)):
        op.location = _as_calls(op.location, call.file) or home
        if op.name in ("tt.load", "tt.store"):
            _drop_cache_hints(op.attributes)
        elif op.name == "tt.dot":
            _round_to_tf32(op)
    return str(module.operation.get_asm(enable_debug_info=True))


def _operations(op: Any) -> Iterator[Any]:
    yield op
    for region in op.regions:
        for block in region:
            for inner in block:
                yield from _operations(inner.operation)


def _drop_cache_hints(attributes: Any) -> None:
    """Each version of the dialect spells them in its own way, and they change no result."""
    if "cachePolicy" in attributes:
        del attributes["cachePolicy"]
    # These are not optional, but their default is not printed.
    for name in ("cache", "evict"):
        if name in attributes:
            attributes[name] = ir.IntegerAttr.get(attributes[name].type, _NO_HINT)


def _round_to_tf32(dot: Any) -> None:
    """XLA's `RoundF32ToTF32ForTf32DotRewritePass`. Triton lets the tensor core cut the bits off."""
    is_tf32 = "inputPrecision" in dot.attributes and dot.attributes["inputPrecision"].value == _TF32
    if not is_tf32 or any(dot.operands[at].type.element_type != ir.F32Type.get() for at in (0, 1)):
        return
    attributes = {
        "asm_string": ir.StringAttr.get("cvt.rna.tf32.f32 $0, $1;"),
        "constraints": ir.StringAttr.get("=r,r"),
        "pure": ir.BoolAttr.get(True),
        "packed_element": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1),
    }
    with ir.InsertionPoint(dot), dot.location:
        for at in (0, 1):
            value = dot.operands[at]
            name = "tt.elementwise_inline_asm"
            dot.operands[at] = ir.Operation.create(name, [value.type], [value], attributes).result


def _as_calls(location: Any, home: str) -> Any:
    """Triton follows only `callsite`, and takes any other place to be in the function's file."""
    if not (places := _places(location)):
        return None
    if len(places) == 1 and places[0].filename != home:
        places.append(ir.Location.file(home, 0, 0))
    return ir.Location.callsite(places[0], places[1:]) if places[1:] else places[0]


def _places(location: Any) -> list[Any]:
    """Innermost first, as `lines.py` has left them."""
    if isinstance(location, ir.NameLoc):
        return _places(location.child_loc)
    if isinstance(location, ir.FusedLoc):
        return [place for part in location.locations for place in _places(part)]
    if isinstance(location, ir.FileLineColLoc):
        return [ir.Location.file(location.filename, location.start_line, location.start_col)]
    return []
