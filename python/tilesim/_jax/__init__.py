"""The seam with JAX, and the only package that touches its private modules."""

from tilesim._jax.hook import Hook

__all__ = ["Hook"]
