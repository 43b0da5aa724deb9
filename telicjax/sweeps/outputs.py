"""What a swept function returns, as flat named arrays."""

import dataclasses
from collections.abc import Iterator, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from telicjax.core.status import Status, worst


def named_arrays(output: object) -> dict[str, Array]:
    """Nested names are joined by `_`, and a lone array is `value`.

    Where any part has a `status`, the point's `status` is the worst of them and `converged` goes with it.
    """
    named: dict[str, Array] = {}
    statuses = []
    for place, leaf in _leaves(output, ()):
        name = "_".join(place) or "value"
        if name in named:
            raise ValueError(f"function returns two outputs that would both be named {name!r}")
        named[name] = jnp.asarray(leaf)
        if jnp.issubdtype(named[name].dtype, jax.dtypes.prng_key):
            raise ValueError(f"function returns a random key as {name!r}; return its jax.random.key_data")
        if place[-1:] == ("status",):
            statuses.append(named[name])
    if not named:
        raise ValueError("function returns no array")
    if statuses:
        own = named.get("status")
        shapes = {status.shape for status in statuses}
        # Statuses along a whole axis are combined point by point.
        combined = jnp.stack(statuses).max(0) if len(shapes) == 1 else worst(*statuses)
        named["status"] = combined if own is None else jnp.maximum(own, combined)
        named.setdefault("converged", named["status"] == Status.CONVERGED)
    return named


def _leaves(value: object, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if eqx.is_array_like(value):
        yield place, value
        return
    if dataclasses.is_dataclass(value):
        kept = [f for f in dataclasses.fields(value) if f.metadata.get("swept", not f.metadata.get("static"))]
        parts = {field.name: getattr(value, field.name) for field in kept}
    elif isinstance(value, tuple | list):
        parts = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif isinstance(value, Mapping):
        parts = value
    elif value is None or callable(value):
        parts = {}
    else:
        name = "_".join(place) or "its value"
        raise ValueError(f"function must return arrays, but {name} is {type(value).__name__}")
    for name, part in parts.items():
        yield from _leaves(part, (*place, str(name)))
