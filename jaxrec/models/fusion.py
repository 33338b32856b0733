"""Control over XLA's fusion of elementwise operations on a CPU."""

import jax
from jaxtyping import Array


def materialize_on_cpu(x: Array) -> Array:
    """Returns `x`, which a CPU computes once and stores. Other platforms fuse as usual.

    XLA's CPU backend otherwise recomputes a chain of elementwise operations in each of its consumers.
    """
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)
