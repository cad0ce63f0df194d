"""The seam with JAX, and the only package that touches its private modules."""

# First, so that too old a JAX is told so before anything else fails on it.
from tilesim._jax import private as private
from tilesim._jax.hook import Hook

__all__ = ["Hook"]
