"""Load a pytree of JAX arrays, each in the dtype and sharding that is asked for."""

from formats.extras import require

require("jax", "jax", "savedmodel.jax")

from savedmodel.jax.loading import load  # noqa: E402

__all__ = ["load"]
