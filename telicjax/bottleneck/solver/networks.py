"""The two Bayesian networks of a multivariate bottleneck, their informations, and the search."""

import dataclasses
import graphlib
from collections.abc import Mapping, Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from telicjax.bottleneck.solver.reseeding import reseed, tidy
from telicjax.bottleneck.solver.soft import accelerate, tolerance_of
from telicjax.bottleneck.solver.source import floored, table_information
from telicjax.core.logspace import normalize, safe_divide
from telicjax.numerics.linear.dense import einsum
from telicjax.numerics.loop import Outcome
from telicjax.numerics.settings import Settings

Network = Mapping[str, Sequence[str] | str]
"""Each variable's parents."""

Encoders = tuple[Float[Array, "*parents T"], ...]
_Family = tuple[int, ...]
_RUNGS = 4


class Networks(eqx.Module):
    """Variables are numbered with the joint's axes first and the bottlenecks after them.

    Attributes:
        joint: the distribution of the observed variables.
        names: the bottlenecks.
        compressions: each bottleneck's parents in the input network, then itself.
        predictions: for each variable with parents in the output network, those and then itself.
    """

    joint: Float[Array, "*observed"]
    names: tuple[str, ...] = eqx.field(static=True)
    compressions: tuple[_Family, ...] = eqx.field(static=True)
    predictions: tuple[_Family, ...] = eqx.field(static=True)

    @classmethod
    def parse(cls, joint: Array, variables: Sequence[str], inputs: Network, outputs: Network) -> Self:
        """From names, with a `ValueError` for networks that define no bottleneck."""
        if len(set(variables)) != len(variables) or len(variables) != joint.ndim:
            raise ValueError(f"variables must give {joint.ndim} different names, one for each axis of joint")
        names = tuple(name for name in inputs if name not in variables)
        known = [*variables, *names]
        compressions = _families("inputs", inputs, known, variables)
        predictions = _families("outputs", outputs, known, known)
        if not names or not set(names) <= compressions.keys():
            raise ValueError("inputs must add at least one bottleneck variable, and give each one parents")
        if not predictions:
            raise ValueError("outputs must give parents to at least one variable")
        return cls(joint, names, tuple(compressions[name] for name in names), tuple(predictions.values()))

    @property
    def mass(self) -> tuple[Float[Array, "*parents"], ...]:
        """The distribution of each bottleneck's parents."""
        return tuple(self._marginal((), family[:-1]) for family in self.compressions)

    def complexity(self, encoders: Encoders) -> Float[Array, ""]:
        """The sum of `I(T; parents)` over the bottlenecks of the input network."""
        return self._information(encoders, self.compressions)

    def relevance(self, encoders: Encoders) -> Float[Array, ""]:
        """The sum of `I(X; parents)` over the output network."""
        return self._information(encoders, self.predictions)

    def update(self, encoders: Encoders, beta: Array) -> Encoders:
        """The self-consistent update of all encoders at once."""
        return tuple(self.update_one(encoders, index, beta) for index in range(len(encoders)))

    def update_one(self, encoders: Encoders, index: int, beta: Array) -> Float[Array, "*parents T"]:
        """The self-consistent update of one encoder, given them all."""
        encoders = tuple(map(normalize, encoders))

        def tables(encoder: Array) -> tuple[Array, list[Array]]:
            trial = (*encoders[:index], encoder, *encoders[index + 1 :])
            clusters = self._marginal(trial, self.compressions[index][-1:])
            return floored(clusters), [floored(self._table(trial, family)) for family in self.predictions]

        # Each table's pointwise information, averaged given this encoder's input and output, is its slope.
        (clusters, predictions), pull_back = jax.vjp(tables, encoders[index])
        (slopes,) = pull_back((jnp.log(clusters), [beta * _pointwise(table) for table in predictions]))
        return jax.nn.softmax(safe_divide(slopes, self.mass[index][..., None]))

    def _marginal(self, encoders: Encoders, family: _Family) -> Array:
        operands: list = [self.joint, list(range(self.joint.ndim))]
        # Encoders outside the family sum to 1, so the joint of all variables is never formed.
        for encoder, axes in zip(encoders, self.compressions, strict=False):
            if axes[-1] in family:
                operands += [encoder, list(axes)]
        return einsum(*operands, list(family))

    def _table(self, encoders: Encoders, family: _Family) -> Float[Array, "parents child"]:
        marginal = self._marginal(encoders, family)
        return marginal.reshape(-1, marginal.shape[-1])

    def _information(self, encoders: Encoders, families: tuple[_Family, ...]) -> Array:
        return jnp.stack([table_information(self._table(encoders, family)) for family in families]).sum()


def best_encoders(
    networks: Networks, beta: Array, shapes: tuple, key: PRNGKeyArray, restarts: int, settings: Settings
) -> Outcome[Encoders]:
    """The best encoders of these shapes from random starts, some of them annealed up to beta."""
    masses = networks.mass
    weights, unravel = ravel_pytree(
        tuple(jnp.broadcast_to(mass[..., None], shape) for mass, shape in zip(masses, shapes, strict=True))
    )

    def lower(at: Array, change: Array) -> Array:
        return weights * change / floored(at)

    def climb(encoders: Encoders, rung: tuple[Array, Array, Array]) -> tuple[Encoders, tuple]:
        beta, searching, keys = rung
        goal = tolerance_of(settings, beta, searching=searching)

        def refresh(encoder: Array, mass: Array, key: PRNGKeyArray) -> Array:
            rows = tidy(mass.ravel(), encoder.reshape(mass.size, -1), goal)[0]
            return jnp.where(searching, reseed(mass.ravel(), rows, beta, key), rows).ravel()

        def sweep(flat: Array) -> Array:
            # One encoder at a time never raises the Lagrangian; all at once, they would chase one another.
            encoders = list(unravel(flat))
            for index in range(len(encoders)):
                encoders[index] = networks.update_one(tuple(encoders), index, beta)
            return ravel_pytree(encoders)[0]

        start = jnp.concatenate(list(map(refresh, encoders, masses, keys)))
        outcome = accelerate(sweep, lower, start, beta, dataclasses.replace(settings, tolerance=goal))
        return tuple(map(normalize, unravel(outcome.state))), outcome[1:]

    def restart(lowest: Array, noise: Array, keys: PRNGKeyArray) -> tuple[Outcome, Array]:
        # The last two rungs stay at beta: one converges, and one merges the copies which that leaves.
        rungs = jnp.arange(_RUNGS + 2)
        ladder = beta ** (lowest + (1 - lowest) * rungs.astype(beta.dtype) / (_RUNGS - 1))
        betas = jnp.where((rungs < _RUNGS - 1) & (beta > 1), ladder, beta)
        start = tuple(map(jax.nn.softmax, unravel(3 * noise)))
        encoders, (status, residual, steps) = jax.lax.scan(climb, start, (betas, rungs < _RUNGS, keys))
        cost = networks.complexity(encoders) - beta * networks.relevance(encoders)
        return Outcome(encoders, status[-1], residual[-1], steps.sum(dtype=jnp.int32)), cost

    noise_key, seed_key = jax.random.split(key)
    outcomes, costs = jax.vmap(restart)(
        jnp.minimum(1, jnp.linspace(2, 0, restarts, dtype=beta.dtype)),
        jax.random.normal(noise_key, (restarts, len(weights)), beta.dtype),
        jax.random.split(seed_key, (restarts, _RUNGS + 2, len(shapes))),
    )
    return jax.tree.map(lambda leaf: leaf[jnp.argmin(costs)], outcomes)


def _pointwise(table: Float[Array, "X Y"]) -> Float[Array, "X Y"]:
    return jnp.log(table) - jnp.log(table.sum(0, keepdims=True)) - jnp.log(table.sum(1, keepdims=True))


def _families(
    argument: str, network: Network, known: Sequence[str], may_be_parents: Sequence[str]
) -> dict[str, _Family]:
    edges = {child: [up] if isinstance(up, str) else list(up) for child, up in network.items()}
    for child, parents in edges.items():
        if child not in known:
            raise ValueError(f"{argument} names {child!r}, but the variables are {list(known)}")
        if len(set(parents)) != len(parents) or not set(parents) <= set(may_be_parents):
            raise ValueError(
                f"in {argument}, the parents of {child!r} must be different ones of {list(may_be_parents)}, "
                f"not {parents}"
            )
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"{argument} has a cycle: {' -> '.join(error.args[1])}") from None
    return {child: tuple(map(known.index, [*parents, child])) for child, parents in edges.items() if parents}
