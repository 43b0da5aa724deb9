"""The two Bayesian networks of a multivariate bottleneck, their informations, and their updates."""

import functools
import graphlib
from collections.abc import Mapping, Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.bottleneck.solver.source import floored, information, pointwise, table_information
from telicjax.core.logspace import normalize
from telicjax.numerics.linear.dense import einsum

Network = Mapping[str, Sequence[str] | str]
"""Each variable's parents."""

Encoders = tuple[Float[Array, "*parents T"], ...]
Codes = tuple[Float[Array, "T P"], ...]
"""Encoders with a row for each cluster and a column for each value of the parents."""
_Family = tuple[int, ...]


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
        axes = list(range(self.joint.ndim))
        return tuple(einsum(self.joint, axes, list(family[:-1])) for family in self.compressions)

    def complexity(self, encoders: Encoders) -> Float[Array, ""]:
        """The sum of `I(T; parents)` over the bottlenecks of the input network."""
        return self.informations(to_codes(encoders))[1]

    def relevance(self, encoders: Encoders) -> Float[Array, ""]:
        """The sum of `I(X; parents)` over the output network."""
        return self.informations(to_codes(encoders))[0]

    def update(self, encoders: Encoders, beta: Array) -> Encoders:
        """The self-consistent update of all encoders at once."""
        codes = to_codes(tuple(map(normalize, encoders)))
        return self.to_encoders(tuple(self._update(codes, index, beta) for index in range(len(codes))))

    def to_encoders(self, codes: Codes) -> Encoders:
        """The encoders in their own shapes."""
        return tuple(code.T.reshape(*mass.shape, -1) for code, mass in zip(codes, self.mass, strict=True))

    def informations(self, codes: Codes) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The relevance and the complexity."""
        relevance = [information(*self._table(codes, family)) for family in self.predictions]
        joints = (code * mass.reshape(1, -1) for code, mass in zip(codes, self.mass, strict=True))
        return sum(relevance[1:], relevance[0]), functools.reduce(jnp.add, map(table_information, joints))

    def sweep(self, codes: Codes, beta: Array) -> Codes:
        """Each encoder updated in turn, which never raises the Lagrangian. Columns need not sum to 1."""
        codes = tuple(code / code.sum(0, keepdims=True) for code in codes)
        for index in range(len(codes)):
            codes = (*codes[:index], self._update(codes, index, beta), *codes[index + 1 :])
        return codes

    def mates(self, index: int) -> list[int]:
        """The bottlenecks with the same parents as this one, itself among them."""
        parents = self.compressions[index][:-1]
        return [other for other, family in enumerate(self.compressions) if family[:-1] == parents]

    def _update(self, codes: Codes, index: int, beta: Array) -> Float[Array, "T P"]:
        mass = self.mass[index].reshape(1, -1)
        families = [family for family in self.predictions if self.compressions[index][-1] in family]

        def tables(code: Array) -> list[Array]:
            return [
                self._table((*codes[:index], code, *codes[index + 1 :]), family)[0] for family in families
            ]

        # Each table's pointwise information, averaged given this encoder's input and output, is its slope.
        joints, pull_back = jax.vjp(tables, codes[index])
        pairs = zip(joints, families, strict=True)
        (slopes,) = pull_back([pointwise(joint, *self._axes(family)[1:]) for joint, family in pairs])
        clusters = floored(jnp.sum(codes[index] * mass, 1, keepdims=True))
        return jax.nn.softmax(jnp.log(clusters) + beta * (slopes / jnp.where(mass > 0, mass, 1)), axis=0)

    def _axes(self, family: _Family) -> tuple[list[int], _Family, _Family]:
        """The family's variables with the bottlenecks first, and where its parents and its child then are."""
        variables = sorted(family, key=lambda variable: (variable < self.joint.ndim, variable))
        return variables, tuple(map(variables.index, family[:-1])), (variables.index(family[-1]),)

    def _table(self, codes: Codes, family: _Family) -> tuple[Array, _Family, _Family]:
        """The family's joint, and the axes of its parents and of its child."""
        # Encoders outside the family sum to 1, so the joint of all variables is never formed.
        used, operands = [index for index, axes in enumerate(self.compressions) if axes[-1] in family], []
        while used:
            group = [index for index in used if index in self.mates(used[0])]
            parents, used = self.compressions[used[0]][:-1], [index for index in used if index not in group]
            # Written out, the product of encoders with the same parents leaves one plain matrix product.
            product = functools.reduce(
                lambda a, b: a[..., None, :] * jnp.expand_dims(b, range(a.ndim - 1)),
                [codes[index] for index in group],
            )
            operands.append(
                product.reshape(*product.shape[:-1], *(self.joint.shape[axis] for axis in parents))
            )
            operands.append([*(self.compressions[index][-1] for index in group), *parents])
        variables, first, second = self._axes(family)
        return einsum(*operands, self.joint, list(range(self.joint.ndim)), variables), first, second


def to_codes(encoders: Encoders) -> Codes:
    """The encoders as matrices."""
    return tuple(encoder.reshape(-1, encoder.shape[-1]).T for encoder in encoders)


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
