"""The seam with JAX, and the only package that touches its private modules."""

from tilesim._jax.hook import Hook
from tilesim._jax.refusals import refusal

__all__ = ["Hook", "refusal"]
