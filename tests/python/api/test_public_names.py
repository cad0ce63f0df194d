"""Everything in `tilesim.__all__` explains itself."""

import ast
import dataclasses
import functools
import inspect
import itertools
import subprocess
import sys
import textwrap

import pytest

import tilesim

_MEMBERS = (property, functools.cached_property, classmethod, staticmethod)


def has_docstring(thing):
    """Its own: neither an inherited one, nor the signature that `dataclass` puts in its place."""
    text = (thing.__doc__ or "").strip()
    is_signature = dataclasses.is_dataclass(thing) and text.startswith(f"{thing.__name__}(")
    return bool(text) and not is_signature


def unexplained_fields(cls):
    """Those with no docstring below them, and no mention in backticks in the class's."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    for statement, following in itertools.pairwise([*definition.body, None]):
        match statement, following:
            case _, ast.Expr(ast.Constant(str())):
                pass
            case ast.AnnAssign(ast.Name(name)), _ if f"`{name}`" not in cls.__doc__:
                yield name


def undocumented(thing):
    """The names, in `thing` and its public members, that lack an explanation."""
    missing = [] if has_docstring(thing) else [thing.__name__]
    if inspect.isclass(thing):
        own = [base for base in thing.__mro__ if base is thing or "tilesim" in base.__module__]
        for name, member in (item for base in own for item in vars(base).items()):
            is_code = inspect.isfunction(member) or isinstance(member, _MEMBERS)
            if is_code and not has_docstring(member):
                missing.append(name)
        if dataclasses.is_dataclass(thing):
            missing += unexplained_fields(thing)
    return [name for name in missing if not name.startswith("_")]


@pytest.mark.parametrize("name", tilesim.__all__)
def test_a_public_name_is_documented(name):
    assert undocumented(getattr(tilesim, name)) == []


def test_each_kind_of_gap_is_noticed():
    @dataclasses.dataclass
    class Bare:
        explained: int
        """It has a docstring."""
        field: int
        _private: int

        def method(self): ...

        @property
        def computed(self): ...

        @functools.cached_property
        def cached(self): ...

        @classmethod
        def made(cls): ...

    class Heir(ValueError):
        pass

    def function(): ...

    assert undocumented(Bare) == ["Bare", "method", "computed", "cached", "made", "field"]
    assert undocumented(Heir) == ["Heir"]
    assert undocumented(function) == ["function"]


def test_every_name_loads_without_an_extra():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['cloudpickle', 'jax', 'torch', 'triton']))\n"
        "from tilesim import *\n"
        "fuzz(print, {'n': [1]}, print, 'h100')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("`pip install cloudpickle`\n"), done.stderr
