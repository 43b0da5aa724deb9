"""A second pass, in which an observer asks the policy about every goal and tracks the posterior over them.

Where that posterior is exact, each decision counts as a mean over it, and so over the goal. Elsewhere only
the episode's own goal counts, and whatever is measured against the posterior is an upper bound.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.logspace import safe_divide
from telicjax.core.sharding import jit
from telicjax.core.widths import step_elements
from telicjax.numerics.implicit import detach
from telicjax.relevance.sampled.census import LANES, Census, take_census
from telicjax.relevance.sampled.episodes import Budget, Lane, Run, Turn, Watcher, blank, stream
from telicjax.relevance.sampled.estimates import combined, ratio, rounding
from telicjax.relevance.sampled.evidence import GROUPS, Evidence, Sums, floored_log, grouped, total
from telicjax.relevance.sampled.regions import Place, Regions, spread_out
from telicjax.relevance.sampled.setting import Faults, Setting, faults_of, require_sound
from telicjax.relevance.transitions.ledger import Ledger

Question = Literal["starts", "visits", "transitions"]
ANCHORS = 256
"""How many visited states stand for all, where they are many or have no numbers."""

_DECISIONS_EACH, _LEAST_DECISIONS = 400, 2**15


class Tally(NamedTuple):
    """What the observer has added up, by group.

    Attributes:
        ledger: for each group and region the decisions, those not at its anchor, the new information, the
            goal information or for transitions the old, and the bias that the census gives that.
        links: for transitions, the regions that follow each other.
    """

    episodes: Int[Array, " GROUPS"]
    cut: Int[Array, ""]
    ledger: Ledger
    sums: Sums | None
    links: Bool[Array, "K+1 K+1"] | None

    @property
    def fields(self) -> Float[Array, "5 GROUPS K+1"]:
        """The ledger, by field."""
        return jnp.moveaxis(self.ledger.sums.reshape(GROUPS, -1, 5), 2, 0)

    def pooled(self, field: int, reach: float, biased: bool) -> tuple[Array, Array]:
        """A field's mean and error in each region, if its true value is at most `reach`."""
        counts, bias = self.fields[0], safe_divide(self.fields[4].sum(0), self.fields[0].sum(0))
        mean, error = ratio(self.fields[field], counts)
        # An episode that lingers in a region makes many decisions there, but is one visit.
        visits = counts.sum(0) / jnp.maximum(safe_divide(GROUPS * counts.var(0), counts.sum(0)), 1)
        return jnp.clip(mean, 0, reach), combined(error, reach / (1 + visits), biased * bias, rounding(mean))


class _Notes(NamedTuple):
    belief: Float[Array, " G"]
    memories: PyTree
    region: Int[Array, ""]


def lanes_for(setting: Setting) -> int:
    """How many decisions to weigh at once, in whole groups."""
    return GROUPS * min(max(step_elements() // (4 * GROUPS * setting.n_goals), 1), LANES // GROUPS)


def places_of(setting: Setting, states: PyTree) -> Place:
    """Those of a list of states."""
    return jax.vmap(lambda state: Place.of(setting.observe(state)))(states)


def visited_states(setting: Setting, starts_only: bool, key: PRNGKeyArray) -> PyTree:
    """States that are spread over where the policy goes. Repeats, if there are too few, come last."""
    count = setting.observations or ANCHORS
    # Regions of the final number let both censuses share their compiled code.
    regions, budget = (
        regions_of(setting, blank(setting.state, count)),
        Budget.of(2 * LANES),
    )
    census, faults = take_census(setting, regions, budget, starts_only, key)
    require_sound(faults)
    return _spread_out(setting, census.states, census.decisions, count)


@jit
def regions_of(setting: Setting, states: PyTree, radius: Float[Array, ""] | None = None) -> Regions:
    """Those around a list of states."""
    return Regions.around(places_of(setting, states), np.inf if radius is None else radius)


def watch(
    setting: Setting, regions: Regions, episodes: int | None, question: Question, key: PRNGKeyArray
) -> tuple[Tally, Faults]:
    """Both passes. By default the second lasts for a set number of decisions to each region."""
    more, (census_key, key) = min(max(setting.n_goals // 4, 4), 32), jax.random.split(key)
    decisions = max(_DECISIONS_EACH * regions.size, _LEAST_DECISIONS)

    def budget(times: int, lanes: int) -> Budget:
        return Budget.of(times * episodes) if episodes else Budget.of(turns=-(-times * decisions // lanes))

    census, early = take_census(setting, regions, budget(more, LANES), question == "starts", census_key)
    require_sound(early)
    tally, faults = _observe(setting, regions, census, budget(1, lanes_for(setting)), question, key)
    require_sound(faults)
    return tally, early | faults


@jit
def _spread_out(setting: Setting, states: PyTree, decisions: Array, count: int) -> PyTree:
    chosen = spread_out(places_of(setting, states), decisions > 0, count)
    return jax.tree.map(lambda leaf: leaf[chosen], states)


@jit
def _observe(
    setting: Setting, regions: Regions, census: Census, budget: Budget, question: Question, key: PRNGKeyArray
) -> tuple[Tally, Faults]:
    setting, regions, width = detach(setting).tabulated(), detach(regions), lanes_for(setting)
    shares, goals, size = census.shares(setting.probs), setting.n_goals, regions.size + 1
    log_shares, dtype = floored_log(shares), shares.dtype

    def begin(index: Array, state: PyTree) -> _Notes:
        return _Notes(
            setting.prior(state), setting.first_memories(setting.observe(state)), jnp.int32(size - 1)
        )

    def decide(lane: Lane, keys: PRNGKeyArray) -> tuple:
        seen, (belief, memories, before) = setting.observe(lane.state), lane.notes
        unlikely = faults_of(prior=jnp.where(lane.time == 0, jnp.log(belief[lane.index]), 0))
        # Not having stopped is evidence.
        belief = belief if question == "starts" else jnp.where(setting.are_over(lane.state), 0, belief)
        belief = safe_divide(belief, total(belief))
        truth = belief if setting.knows_episodes else jax.nn.one_hot(lane.index, goals, dtype=dtype)
        choices, (region, exact) = setting.choices(seen, memories), regions.locate(Place.of(seen))
        move = setting.move(
            keys, lane.index, lane.state, jax.tree.map(lambda leaf: leaf[lane.index], choices)
        )
        evidence = Evidence.of(choices, truth, move.action)
        new, pooled = evidence.information(belief), jax.vmap(evidence.information)(shares[region])
        if question == "transitions":
            # By the chain rule, what the action does not explain of the posterior's divergence from p(g|s).
            pooled = total(truth[None] * (floored_log(belief)[None] - log_shares[region])) + new - pooled
        # Noise in the census adds a bias that is twice as large for each half of it.
        bias = pooled[1:].mean() - pooled[0]
        fields = jnp.stack([jnp.ones((), dtype), (~exact).astype(dtype), new, pooled[0] - bias, bias])
        sums = Sums.of(evidence, evidence.by_goal(shares[region, 0]), lane.index, move, census)

        def remember(goal: PyTree, memory: PyTree) -> PyTree:
            return setting.policy.update(
                memory, (goal, seen), move.action, (goal, setting.observe(move.arrival))
            )

        notes = _Notes(
            evidence.after(belief, move.action), jax.vmap(remember)(setting.goals, memories), region
        )
        move = move._replace(
            faults=move.faults | unlikely | faults_of(choice=total(evidence.own)) & ~unlikely.any()
        )
        return move, notes, (region, before, fields, None if question == "transitions" else sums)

    def record(tally: Tally, turn: Turn) -> Tally:
        (region, before, fields, sums), links = turn.readings, tally.links
        rows = np.arange(width, dtype=np.int32) % GROUPS * size + region
        return Tally(
            tally.episodes + turn.started.reshape(-1, GROUPS).sum(0, dtype=jnp.int32),
            tally.cut + turn.cut.sum(dtype=jnp.int32),
            tally.ledger.add(rows, jnp.where(turn.counted[:, None], fields, 0)),
            jax.tree.map(jnp.add, tally.sums, grouped(sums, turn.counted)),
            None if links is None else links.at[jnp.where(turn.counted, before, size - 1), region].set(True),
        )

    sums = Sums(
        *jnp.zeros((3, GROUPS, goals), dtype), flows=jnp.zeros((GROUPS, setting.actions or 1, goals), dtype)
    )
    kept = (None, jnp.zeros((size, size), bool)) if question == "transitions" else (sums, None)
    empty = Tally(jnp.zeros(GROUPS, jnp.int32), jnp.int32(0), Ledger.empty(GROUPS * size, 5, dtype), *kept)
    run: Run[Tally] = stream(
        setting, Watcher(begin, decide, record), empty, width, budget, question == "starts", key
    )
    return run.totals, run.faults
