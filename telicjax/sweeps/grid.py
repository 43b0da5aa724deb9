"""Named axes, the points that they span, and the labelled Dataset of values at those points."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import ArrayLike

from telicjax.io.results import storable_type

if TYPE_CHECKING:
    import xarray as xr

Axes = Mapping[str, ArrayLike]
Dims = Mapping[str, Sequence[str]]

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
        places = self._places(point)
        return {name: jnp.asarray(values)[places.get(name, ...)] for name, values in self.axes.items()}

    def key_at(self, key: PRNGKeyArray, point: Array) -> PRNGKeyArray:
        """A key for the point's values, whichever others the axes hold and in whatever order."""
        words = jnp.zeros(2, jnp.uint32)
        for name, place in self._places(point).items():
            labels = _numbered(_rounded(self.axes[name]))
            hashes = b"".join(hashlib.blake2s(name.encode() + x, digest_size=8).digest() for x in labels)
            words += jnp.asarray(np.frombuffer(hashes, "<u4").reshape(-1, 2))[place]
        return jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])

    def _places(self, point: Array) -> dict[str, Array]:
        return dict(zip(self.sizes, jnp.unravel_index(point, tuple(self.sizes.values())), strict=True))

    def places_of(self, other: "Grid") -> dict[str, np.ndarray] | None:
        """Where the other grid's values lie on these axes, or -1. `None` if the two can share no point."""
        if (other.whole, other.axes.keys()) != (self.whole, self.axes.keys()):
            return None
        places = {}
        for name, theirs in other.axes.items():
            mine = self.axes[name]
            # Values that differ only in digits which the function never sees are the same.
            seen = jax.dtypes.canonicalize_dtype(
                np.result_type(*map(storable_type, (mine.dtype, theirs.dtype)))
            )
            own, sought = (_numbered(np.asarray(values, seen)) for values in (mine, theirs))
            if mine.shape[1:] != theirs.shape[1:] or (name == self.whole and own != sought):
                return None
            index = {label: place for place, label in enumerate(own)}
            places[name] = np.array([index.get(label, -1) for label in sought])
        return {name: places[name] for name in other.sizes}

    def renumber(self, places: dict[str, np.ndarray], points: np.ndarray) -> np.ndarray:
        """Points of the grid that has these `places_of`, as points of this one or -1."""
        if not places:
            return points
        there = np.unravel_index(points, [len(axis) for axis in places.values()])
        here = {name: axis[index] for (name, axis), index in zip(places.items(), there, strict=True)}
        index = [here[name] for name in self.sizes]
        flat = np.ravel_multi_index(index, tuple(self.sizes.values()), mode="clip")
        return np.where(np.min(index, axis=0) >= 0, flat, -1)

    def fingerprint(self) -> str:
        """A hash of the names and values."""
        parts = [(name, values.shape, values.astype(float).tobytes()) for name, values in self.axes.items()]
        return hashlib.sha256(repr((parts, self.whole)).encode()).hexdigest()

    def label(self, values: dict[str, np.ndarray], dims: Dims) -> "xr.Dataset":
        """The Dataset of outputs whose first axis runs over the points."""
        import xarray as xr

        variables = {}
        for name, flat in values.items():
            own = self.output_dims(name, flat.shape[1:], dims)
            shaped = flat.reshape((*self.sizes.values(), *flat.shape[1:]))
            if len({*self.sizes, *own}) < shaped.ndim:
                raise ValueError(f"dims gives {name!r} the axes {[*self.sizes, *own]}, which must all differ")
            variable = xr.Variable((*self.sizes, *own), shaped)
            stored = self._stored_name(name)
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

    def unlabel(
        self, results: "xr.Dataset", like: dict[str, np.ndarray], dims: Dims
    ) -> dict[str, np.ndarray] | None:
        """What `label` was given, or `None` unless the results hold just these outputs, on these axes."""
        if set(results.data_vars) != set(map(self._stored_name, like)):
            return None
        values = {}
        for name, flat in like.items():
            variable, shape = results[self._stored_name(name)], flat.shape[1:]
            sizes = self.sizes | dict(zip(self.output_dims(name, shape, dims), shape, strict=True))
            if dict(variable.sizes) != sizes:
                return None
            values[name] = variable.transpose(*sizes).values.reshape(self.size, *shape)
        return values

    def stored_in(self, results: "xr.Dataset") -> "Grid | None":
        """The grid that results have on axes named as these are, if they have them all."""
        names = {name: f"{name}_values" if axis.ndim > 1 else name for name, axis in self.axes.items()}
        if not all(stored in results.coords and results[stored].ndim for stored in names.values()):
            return None
        order = sorted(names, key=lambda name: list(results.coords).index(names[name]))
        return Grid({name: results[names[name]].values for name in order}, self.whole)

    def _stored_name(self, output: str) -> str:
        return f"{output}_output" if output in self.axes else output

    def output_dims(self, name: str, shape: tuple[int, ...], dims: Dims) -> list[str]:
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


def _rounded(values: np.ndarray) -> np.ndarray:
    """Whole numbers as they are and others to float32's digits, so that a value's type does not matter."""
    with np.errstate(invalid="ignore"):
        exact = values.astype(float)
        fraction, exponent = np.frexp(exact)
        short = np.ldexp(fraction.astype(np.float32).astype(float), exponent)
    return np.where(exact == np.round(exact), exact, short) + 0  # which also turns -0 into 0


def _numbered(values: np.ndarray) -> list[bytes]:
    """Each value's bytes, with how often it has come before."""
    before, labels = Counter(), []
    for value in map(np.ndarray.tobytes, values.reshape(len(values), -1)):
        labels.append(b"%d:%b" % (before[value], value))
        before[value] += 1
    return labels
