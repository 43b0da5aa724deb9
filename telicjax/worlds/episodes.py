"""Observed behavior: episodes of unequal length, by subject, condition and block."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from telicjax.core.checks import as_float, is_traced, require, require_finite, require_shape
from telicjax.core.printing import AbstractSummary
from telicjax.io.tables.cells import Table
from telicjax.io.tables.labels import Given, Label
from telicjax.io.tables.missing import Missing
from telicjax.io.tables.ragged import Lists, pad_lists, split_rows
from telicjax.io.tables.trials import Where, read_trials

Group = ArrayLike | Sequence[Label] | Sequence[Sequence[Label]] | None
ROLES = ("state", "action", "reward", "subject", "condition", "block", "episode", "trial")


class Labels(NamedTuple):
    """What each code stands for, in order. `None` means that the codes were given as they are."""

    state: tuple[Label, ...] | None = None
    action: tuple[Label, ...] | None = None
    subject: tuple[Label, ...] | None = None
    condition: tuple[Label, ...] | None = None
    block: tuple[Label, ...] | None = None


class Episodes(AbstractSummary):
    """`E` episodes padded to `T` steps. Codes count from 0, and -1 is padding or a missed trial.

    Attributes:
        states: the state at each step. The last may have no action.
        actions: the action taken in that state, or `None` if only states were recorded.
        rewards: the reward that followed, 0 outside `mask`, or `None`.
        subject: whose episode it is.
        condition: its condition or, where conditions alternate within episodes, each step's. It also picks
            the environment where there are several layouts.
        block: its block.
        dropped: how many of its trials were missed.
        labels: what the codes stand for.

    Examples:
        >>> tx.Episodes.from_lists([[0, 1, 2], [4]], [[1, 1, 0], [3]]).mask.tolist()
        [[True, True, True], [True, False, False]]
    """

    states: Int[Array, "E T"]
    actions: Int[Array, "E T"] | None
    rewards: Float[Array, "E T"] | None
    subject: Int[Array, " E"]
    condition: Int[Array, "E *T"]
    block: Int[Array, " E"]
    dropped: Int[Array, " E"]
    labels: Labels = eqx.field(static=True)

    def __init__(
        self,
        states: Int[ArrayLike, "E T"] | None,
        actions: Int[ArrayLike, "E T"] | None = None,
        *,
        rewards: Float[ArrayLike, "E T"] | None = None,
        mask: Bool[ArrayLike, "E T"] | None = None,
        subject: Group = None,
        condition: Group = None,
        block: Group = None,
        dropped: Int[ArrayLike, " E"] | None = None,
        labels: Labels = Labels(),  # noqa: B008
    ) -> None:
        """From padded arrays, of which steps outside `mask` are ignored. A bandit has `states=None`.

        `subject` and `block` hold any label for each episode, and `condition` codes or text for each
        episode or each step.
        """
        if states is None and actions is None:
            raise ValueError("give states, actions or both")
        first: Any = actions if states is None else states
        require_shape("actions" if states is None else "states", first, ("E", "T"))
        shape = np.shape(first)
        for name, value in (("actions", actions), ("rewards", rewards), ("mask", mask)):
            if value is not None:
                require_shape(name, value, shape)
        xp: Any = jnp if is_traced((states, actions, rewards, mask)) else np
        labels = labels._replace(state=(0,)) if states is None else labels
        seen: Any = xp.ones(shape, bool) if mask is None else xp.asarray(mask, bool)
        codes = _codes("states", xp.where(seen, 0 if states is None else xp.asarray(states), np.int8(-1)))
        taken = codes
        if actions is not None:
            taken = _codes("actions", xp.where(codes >= 0, xp.asarray(actions), np.int8(-1)))
        if rewards is not None:
            rewards = earned = xp.where(taken >= 0, xp.asarray(rewards), 0)
            require_finite("rewards", earned)
        # Data known in advance stay so inside jit, where their sizes and checks are still needed.
        with jax.ensure_compile_time_eval():
            self.states = jnp.asarray(codes)
            self.actions = None if actions is None else jnp.asarray(taken)
            self.rewards = None if rewards is None else as_float(rewards)
            self.subject, subjects = _group("subject", subject, labels.subject, shape[:1])
            self.condition, conditions = _group("condition", condition, labels.condition, shape[:1], shape)
            self.block, blocks = _group("block", block, labels.block, shape[:1])
            self.dropped = jnp.asarray(np.zeros(shape[0]) if dropped is None else dropped, jnp.int32)
        self.labels = labels._replace(subject=subjects, condition=conditions, block=blocks)

    @classmethod
    def from_lists(
        cls,
        states: Lists | None,
        actions: Lists | None = None,
        *,
        rewards: Lists | None = None,
        subject: Group = None,
        condition: Group = None,
        block: Group = None,
    ) -> Self:
        """From one sequence per episode, with one action per state; a last state may go without.

        `None` or NaN marks a missed trial.
        """
        arrays, dropped = pad_lists(states=states, actions=actions, rewards=rewards)
        groups: dict = {"subject": subject, "condition": condition, "block": block}
        steps = arrays.get("states"), arrays.get("actions")
        return cls(*steps, rewards=arrays.get("rewards"), **groups, dropped=dropped)

    @classmethod
    def from_table(
        cls,
        table: str | Path | Table,
        *,
        state: str | None = None,
        action: str | None = None,
        reward: str | None = None,
        subject: str | None = None,
        condition: str | None = None,
        block: str | None = None,
        episode: str | None = None,
        trial: str | None = None,
        where: Where = None,
        missing: Missing = None,
        state_labels: Given = None,
        action_labels: Given = None,
        condition_labels: Given = None,
    ) -> Self:
        """From a file or DataFrame with one row a step, given the names of its columns.

        Rows that agree in `subject`, `condition`, `block` and `episode` form one episode, except that
        conditions which alternate stay in one history. A trial with a blank state, action or reward is
        missed, and counted in `dropped`. A value that looks like a missing code is named in a `ValueError`
        until `missing` or the labels say what it is.

        Args:
            trial: a column that numbers the steps of an episode; its gaps are missed trials, unless `where`
                made them. By default the rows are in order.
            where: reads only the rows with these values, as in `{"task": "choice", "session": [1, 2]}`.
            missing: the codes of a missed trial in the state and action columns, or codes by column name.
            state_labels: every state, in the environment's order, such as `range(1, 101)`. By default those
                in the table, sorted. `action_labels` and `condition_labels` are alike.
        """
        named = {"state": state, "action": action, "reward": reward, "subject": subject}
        named |= {"condition": condition, "block": block, "episode": episode, "trial": trial}
        given = {"state_labels": state_labels, "action_labels": action_labels}
        given |= {"condition_labels": condition_labels}
        return read_episodes(cls, table, named | given, missing, where)[0]

    def _shown(self) -> dict[str, PyTree]:
        sizes = {"subjects": self.n_subjects, "episodes": len(self)}
        return sizes | {"trials": np.sum(self.mask), "dropped": np.sum(self.dropped)}

    def __len__(self) -> int:
        return self.states.shape[-2]

    @property
    def mask(self) -> Bool[Array, "E T"]:
        """The steps that hold a choice: an action or, where none were recorded, a known next state."""
        if self.actions is not None:
            return self.actions >= 0
        return (self.states >= 0) & (self.next_states >= 0)

    @property
    def next_states(self) -> Int[Array, "E T"]:
        """The state after each step, or -1 where it is not known."""
        return jnp.roll(self.states, -1, axis=-1).at[..., -1].set(-1)

    @property
    def n_subjects(self) -> int:
        """How many subjects there are."""
        return self.count("subject")

    def count(self, role: str) -> int:
        """How many codes a "state", "action", "subject", "condition" or "block" has."""
        if (labels := getattr(self.labels, role)) is not None:
            return len(labels)
        codes = getattr(self, {"state": "states", "action": "actions"}.get(role, role))
        if codes is None:
            raise ValueError("episodes has no actions; implied_actions finds them from an environment")
        if is_traced(codes):
            raise ValueError(
                f"episodes are traced, so their {role}s cannot be counted; give n_{role}s or labels"
            )
        return int(np.max(np.asarray(codes), initial=0)) + 1

    def select(self, chosen: Array | np.ndarray | Sequence[int] | slice) -> Self:
        """The episodes picked by a boolean mask, indices or a slice. Subjects left with none are removed."""
        if not isinstance(chosen, slice) and np.ndim(chosen) > 1:
            raise ValueError("select picks whole episodes; to pick a condition, call by_condition() first")
        picked = jax.tree.map(lambda leaf: np.asarray(leaf)[chosen], self)
        kept, subject = np.unique(picked.subject, return_inverse=True)
        names = self.labels.subject or range(self.n_subjects)
        labels = self.labels._replace(subject=tuple(names[i] for i in kept))
        return dataclasses.replace(picked, subject=subject, labels=labels)

    def by_condition(self) -> Self:
        """Episodes in which conditions alternate, cut into one for each condition."""
        if self.condition.ndim == 1:
            return self
        host = jax.tree.map(np.asarray, self)
        episode, condition, (rows, steps), slots = split_rows(host.condition, host.states >= 0)

        def moved(values: np.ndarray, blank: int) -> np.ndarray:
            pieces = np.full((len(episode), slots[1].max(initial=0) + 1), blank, values.dtype)
            pieces[slots] = values[rows, steps]
            return pieces

        return type(self)(
            moved(host.states, -1),
            None if host.actions is None else moved(host.actions, -1),
            rewards=None if host.rewards is None else moved(host.rewards, 0),
            subject=host.subject[episode],
            condition=condition,
            block=host.block[episode],
            # A skipped trial has no condition, so an episode's first piece counts them all.
            dropped=host.dropped[episode] * (np.diff(episode, prepend=-1) != 0),
            labels=self.labels,
        )

    def until(self, state: Int[ArrayLike, "..."]) -> Self:
        """Each episode cut at its first arrival in the state, or in any of several."""
        return cut_at(self, jnp.isin(self.states, jnp.asarray(state)))


def cut_at[E: Episodes](episodes: E, arrived: Bool[Array, "E T"]) -> E:
    """Each episode up to the state of its first marked step."""
    ended = jnp.cumsum(arrived, axis=-1)
    actions = None if episodes.actions is None else jnp.where(ended > 0, -1, episodes.actions)
    return with_steps(episodes, jnp.where(ended - arrived > 0, -1, episodes.states), actions, ended == 0)


def read_episodes[E: Episodes](
    cls: type[E], table: str | Path | Table, options: Mapping[str, Any], missing: Missing, where: Where
) -> tuple[E, np.ndarray]:
    """The episodes for `from_table`'s columns and labels, and each step's row in the table."""
    columns = {role: options[role] for role in ROLES if options.get(role) is not None}
    given = {role: options.get(f"{role}_labels") for role in ("state", "action", "condition")}
    arrays, found, dropped, rows = read_trials(table, columns, missing, given, where)
    groups = {role: arrays.get(role) for role in ("subject", "condition", "block")}
    states, actions, rewards = map(arrays.get, ("state", "action", "reward"))
    labels = Labels(*map(found.get, Labels._fields))
    return cls(states, actions, rewards=rewards, **groups, dropped=dropped, labels=labels), rows


def with_steps[E: Episodes](episodes: E, states: Array, actions: Array | None, rewarded: ArrayLike) -> E:
    """The episodes with other steps, unchecked, and with rewards only where `rewarded`."""
    rewards = None if episodes.rewards is None else jnp.where(rewarded, episodes.rewards, 0)
    steps = operator.attrgetter("states", "actions", "rewards")
    return eqx.tree_at(steps, episodes, (states, actions, rewards), is_leaf=lambda leaf: leaf is None)


def _codes(name: str, values: Array | np.ndarray, least: int = -1) -> Array | np.ndarray:
    message = f"{name} must be whole numbers from 0" + (", or -1 where there is none" if least else "")
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{message}; Episodes.from_table reads text labels")
    require(lambda _, x: (x >= least) & (x < 2**31 - 1) & (x % 1 == 0), values, message=message)
    return values.astype(np.int32)


def _group(
    name: str, values: Any, labels: tuple | None, *shapes: tuple[int, ...]
) -> tuple[Array, tuple | None]:
    if values is None:
        return jnp.asarray(np.zeros(shapes[0], np.int32)), labels or (0,)
    require_shape(name, values, *shapes)
    values = values if is_traced(values) else np.asarray(values)
    # A condition's number picks a layout, so it is never renumbered.
    if labels is None and not is_traced(values) and (name != "condition" or values.dtype.kind not in "iu"):
        distinct, values = np.unique(values, return_inverse=True)
        labels = tuple(distinct.tolist())
    if labels is not None:
        require(lambda _, x: x < len(labels), values, message=f"{name} holds a code that has no label")
    return jnp.asarray(_codes(name, values, least=0)), labels
