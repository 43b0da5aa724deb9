"""Named axes, the points that they span, and the labelled Dataset of values at those points."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from telicjax.io.results import storable_type

if TYPE_CHECKING:
    import xarray as xr

Axes = Mapping[str, ArrayLike]

MAX_POINTS = 2**30


class Grid:
    """Points are numbered in row-major order over every axis but `whole`, which each point spans."""

    def __init__(self, axes: Axes, whole: str | None) -> None:
        if not isinstance(axes, Mapping) or not axes:
            raise ValueError('axes must name at least one axis, as in {"beta": [0.1, 1]}')
        self.axes = {name: np.array(values) for name, values in axes.items()}
        for name, values in self.axes.items():
            if not isinstance(name, str):
                raise ValueError(f"an axis is a keyword argument, so its name must be text, not {name!r}")
            if not values.ndim or not values.size or storable_type(values.dtype).kind not in "biuf":
                raise ValueError(
                    f"axis {name!r} must be a list of numbers, or of arrays of one shape, and not empty"
                )
            if values.dtype.kind in "iu" and np.any(np.asarray(jnp.asarray(values)) != values):
                raise ValueError(
                    f"axis {name!r} holds integers too large for 32 bits; turn on jax_enable_x64"
                )
        if whole is not None and whole not in self.axes:
            raise ValueError(f"whole must be one of the axes {list(self.axes)}, not {whole!r}")
        self.whole = whole
        self.sizes = {name: len(values) for name, values in self.axes.items() if name != whole}
        self.size = math.prod(self.sizes.values())
        if self.size > MAX_POINTS:
            raise ValueError(f"axes span {self.size:,} points; the limit is {MAX_POINTS:,}")

    def arguments(self, point: Array) -> dict[str, Array]:
        """The value of each axis at a point."""
        places = dict(zip(self.sizes, jnp.unravel_index(point, tuple(self.sizes.values())), strict=True))
        return {name: jnp.asarray(values)[places.get(name, ...)] for name, values in self.axes.items()}

    def fingerprint(self) -> str:
        """A hash of the names and values."""
        parts = [(name, values.shape, values.astype(float).tobytes()) for name, values in self.axes.items()]
        return hashlib.sha256(repr((parts, self.whole)).encode()).hexdigest()

    def label(self, values: dict[str, np.ndarray], dims: Mapping[str, Sequence[str]]) -> "xr.Dataset":
        """The Dataset of outputs whose first axis runs over the points."""
        import xarray as xr

        variables = {}
        for name, flat in values.items():
            own = self.output_dims(name, flat.shape[1:], dims)
            shaped = flat.reshape((*self.sizes.values(), *flat.shape[1:]))
            if len({*self.sizes, *own}) < shaped.ndim:
                raise ValueError(f"dims gives {name!r} the axes {[*self.sizes, *own]}, which must all differ")
            variable = xr.Variable((*self.sizes, *own), shaped)
            stored = f"{name}_output" if name in self.axes else name
            if stored in variables:
                raise ValueError(f"function returns two outputs that would both be named {stored!r}")
            variables[stored] = variable.transpose(*self.axes, ..., missing_dims="ignore")
        coordinates = {}
        for name, axis in self.axes.items():
            inner = [f"{name}_dim_{k}" for k in range(axis.ndim - 1)]
            stored = f"{name}_values" if inner else name
            if stored in variables or stored in coordinates:
                raise ValueError(
                    f"axis {name!r} is stored as {stored!r}, the name of an output or another axis"
                )
            # An index of pandas cannot be float16.
            wide = np.float32 if axis.dtype == np.float16 else storable_type(axis.dtype)
            coordinates[stored] = ((name, *inner), axis.astype(wide))
        return xr.Dataset(variables, coordinates)

    def output_dims(self, name: str, shape: tuple[int, ...], dims: Mapping[str, Sequence[str]]) -> list[str]:
        """The names of a point's output axes. The first is `whole` if it has that length and no name."""
        named = [dims[name]] if isinstance(dims.get(name), str) else list(dims.get(name, ()))
        along = self.whole is not None and len(named) < len(shape) and shape[0] == len(self.axes[self.whole])
        leading = [str(self.whole)] if along else []
        if name not in dims:
            return leading + [f"{name}_dim_{k}" for k in range(len(shape) - along)]
        if len(leading + named) != len(shape):
            raise ValueError(
                f"dims names {len(named)} axes of {name!r}, which has shape {list(shape)} at each point"
            )
        return leading + [str(dim) for dim in named]
