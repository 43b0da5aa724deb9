"""Running a pure function over a grid, in chunks, on every device."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from telicjax.core.memory import require_memory
from telicjax.core.status import Status
from telicjax.io.results import provenance, require_storable_names, storable_type
from telicjax.sweeps import hosts
from telicjax.sweeps.devices import over_devices, points_per_chunk
from telicjax.sweeps.grid import Axes, Dims, Grid
from telicjax.sweeps.outputs import named_arrays
from telicjax.sweeps.program import working_bytes
from telicjax.sweeps.records import Judge, OtherSweepError, keyed_by_number
from telicjax.sweeps.store import Store, read_records

if TYPE_CHECKING:
    import xarray as xr


def sweep(
    function: Callable[..., PyTree],
    axes: Axes,
    *,
    key: PRNGKeyArray | None = None,
    out: str | Path | None = None,
    trust_folder: bool = False,
    whole: str | None = None,
    dims: Dims | None = None,
    memory: float | None = None,
    chunk_size: int | None = None,
    devices: Sequence[object] | None = None,
    progress: bool | str = True,
) -> "xr.Dataset":
    """Evaluate `function(**point)` at every combination of the axes' values, compiling it once.

    Args:
        function: pure and traceable. It returns an array, a solver's result, or a dict of those.
        axes: the values of each keyword argument.
        key: if given, `function` also gets `key=`, which depends only on this key and the point's values.
        out: a folder for finished chunks and `results.nc`. Running again computes only what is missing,
            also after values have been added to the axes.
        trust_folder: take your word that the folder holds this function where no hash can show it: after an
            upgrade of telicjax or JAX, or when the function calls back into Python.
        whole: an axis that `function` gets all at once, so that it can warm-start along it. Outputs that
            begin with an axis of that length are labelled with it.
        dims: names for the further axes of outputs, as in `{"moments": ["feature"]}`.
        memory: bytes of working memory per device; by default 512 MB on a CPU and a quarter of a GPU.
        chunk_size: points per chunk, in place of sizing them from `memory`.
        devices: by default all, on every host.
        progress: whether to show a progress bar and a count of failures, or the bar's label.

    Returns:
        A variable per output, over the axes. The attribute `failures` counts the points whose `status` is not
        converged or, if `function` returns no status, that have a NaN output.

    Examples:
        >>> tx.sweep(lambda x: x * x, {"x": [1, 2, 3]}).value.values.tolist()
        [1, 4, 9]
    """
    from tqdm import tqdm

    grid, dims = Grid(axes, whole), dims or {}
    if key is not None and "key" in grid.axes:
        raise ValueError('an axis cannot be named "key" when key is given')

    @functools.cache
    def trace(grid: Grid, by_number: bool) -> tuple[Jaxpr, dict[str, jax.ShapeDtypeStruct]]:
        def at(point: Array) -> dict[str, Array]:
            derive = jax.random.fold_in if by_number else grid.key_at
            keys = {} if key is None else {"key": derive(key, point)}
            return named_arrays(function(**grid.arguments(point), **keys))

        return jax.make_jaxpr(at, return_shape=True)(np.int32(0))

    folder = Path(out or "")
    records = {} if out is None else hosts.ask_leader(lambda: read_records(folder, grid)) or {}
    by_number = keyed_by_number(records, grid)
    program, shapes = trace(grid, by_number)
    if unknown := dims.keys() - shapes.keys():
        raise ValueError(f"dims names {sorted(unknown)}, but the outputs are {list(shapes)}")
    each = sum(shape.size * shape.dtype.itemsize for shape in shapes.values())
    require_memory("the sweep's output", each, grid.size, "points")
    values = {name: np.zeros((grid.size, *s.shape), storable_type(s.dtype)) for name, s in shapes.items()}
    labelled = grid.label(values, dims)  # a bad name fails now, not after the work
    if out is not None:
        require_storable_names(labelled)
    finished = np.zeros(grid.size, bool)

    identity, judge = {}, Judge(folder, grid, lambda *how: trace(*how)[0], trust_folder)
    if out is not None or jax.process_count() > 1:
        identity = {"grid_hash": grid.fingerprint(), "function_hash": judge.identify(grid, by_number)[0]}
        hosts.require_same_everywhere("the sweep's function or grid", "".join(identity.values()))
    store = None if out is None else Store(judge, records, identity)
    if store is not None:
        if refusal := hosts.ask_leader(lambda: _refusal(lambda: store.fill(values, finished, dims))):
            raise OtherSweepError(refusal)
        finished, identity = hosts.share(finished), store.identity
        values = {name: hosts.share(value) if finished.any() else value for name, value in values.items()}

    missing = np.flatnonzero(~finished).astype(np.int32)
    mesh = Mesh(np.array(jax.devices() if devices is None else devices), "points")
    size = points_per_chunk(len(missing), working_bytes(program), mesh, memory, chunk_size)
    compiled = functools.cache(lambda: over_devices(program, mesh, size))  # only if a point is missing

    label, shown = progress if isinstance(progress, str) else "sweep", progress and hosts.is_leader()
    style = {"unit": "point", "leave": False, "delay": 1, "disable": not shown}
    with tqdm(desc=label, total=grid.size, initial=grid.size - len(missing), **style) as bar:
        for points in (missing[start : start + size] for start in range(0, len(missing), size)):
            outputs = compiled()(np.pad(points, (0, size - len(points)), mode="edge"))
            padded = zip(shapes, outputs, strict=True)
            chunk = {name: np.asarray(value, values[name].dtype)[: len(points)] for name, value in padded}
            contiguous = points[-1] - points[0] + 1 == len(points)
            for name, value in chunk.items():
                values[name][slice(points[0], points[-1] + 1) if contiguous else points] = value
            if store is not None:
                hosts.on_leader(lambda points=points, chunk=chunk: store.add(points, chunk))
            bar.update(len(points))

    failures, causes = _failures(values)
    results = grid.label(values, dims).assign_attrs(failures=failures, **provenance(), **identity)
    if store is not None:
        hosts.on_leader(lambda: store.finish(results))
    if failures and shown:
        print(f"the sweep failed at {failures:,} of its points: {causes}", file=sys.stderr)
    return results


def _refusal(action: Callable[[], None]) -> str | None:
    """Why the folder is refused, if it is, so that every host raises the same error."""
    try:
        action()
    except OtherSweepError as error:
        return str(error)
    return None


def _failures(values: dict[str, np.ndarray]) -> tuple[int, str]:
    if "status" in values:
        counts = {code: int(np.sum(values["status"] == code)) for code in Status if code != Status.CONVERGED}
        causes = [f"{n:,} {code.name.lower().replace('_', ' ')}" for code, n in counts.items() if n]
        return sum(counts.values()), ", ".join(causes)
    undefined = [np.isnan(value).reshape(len(value), -1).any(1) for value in values.values() if value.size]
    return int(np.any(undefined, axis=0).sum()), "they hold NaN"
