"""What every policy is."""

import abc

import equinox as eqx
from jaxtyping import Array, PyTree

from telicjax.policies.distributions import Distribution


class AbstractPolicy(eqx.Module):
    """A policy `π(a | history)` (Amir et al., Eq. 2). One with a memory also defines `start` and `update`.

    In a finite environment the observation is the state's index.

    Examples:
        >>> class East(tx.AbstractPolicy):
        ...     def __call__(self, observation, memory=None):
        ...         return tx.Categorical(jnp.log(jnp.array([0.0, 1.0, 0.0, 0.0])))
        >>> print(tx.tabulate(East(), 3).probs[0])
        [0. 1. 0. 0.]
    """

    @abc.abstractmethod
    def __call__(self, observation: PyTree, memory: PyTree = None) -> Distribution:
        """The distribution of the next action: a `Categorical`, a `Normal`, or any with their methods."""

    def start(self, observation: PyTree) -> PyTree:
        """The memory once the first observation is seen."""
        return None

    def update(self, memory: PyTree, observation: PyTree, action: Array, next_observation: PyTree) -> PyTree:
        """The memory after one more step."""
        return memory
