"""The sampler's draws as the quantities that are reported, and what the data leave unidentified."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from telicjax.behavior.population.coordinates import Position
from telicjax.behavior.population.density import Hierarchy
from telicjax.behavior.population.design import Design
from telicjax.behavior.population.priors import Prior, from_logit

UNIDENTIFIED = 0.4
"""A quantity is unidentified if it keeps this share of its prior variance. Where only the sum of two is
known, each keeps a half."""
_TRADED = 0.95
_UNRELIABLE, _RELIABLE = 0.2, 0.7


class Quantity(NamedTuple):
    """Draws, and the names of their axes after `chain` and `draw`."""

    draws: Float[np.ndarray, "chains draws ..."]
    dims: tuple[str, ...] = ()


def quantities(
    design: Design, hierarchy: Hierarchy, bounds: dict[str, tuple[float, float]], position: Position
) -> dict[tuple[str, str], Quantity]:
    """By parameter and kind; `PopulationFit.posterior` lists the kinds."""
    (weights, spreads), found = hierarchy.on_host(np.asarray(position.population)), {}
    coefficients = position.coefficients(hierarchy)
    for name in design.parameters:
        rows = [k for k, (owner, _) in enumerate(design.coefficients) if owner == name]
        own, ends, within = weights[:, :, rows], bounds[name], design.within[: len(rows), : len(rows)]
        values = from_logit((within @ coefficients[:, :, rows]).mT, *ends)
        kinds = {"": Quantity(values.mean(-1), ("subject",))}
        kinds["typical"] = Quantity(from_logit(own[..., 0, 0], *ends))
        kinds["spread"] = Quantity(spreads[..., rows[0]])
        if design.by_condition(name):
            kinds["by_condition"] = Quantity(values, ("subject", "condition"))
            kinds["condition_spread"] = Quantity(spreads[..., rows[1]])
        if contrasts := design.contrasts(name):
            step, middle = (
                np.tensordot(own, np.stack([c[i][: len(rows)] for c in contrasts], -1), 2) for i in (2, 3)
            )
            effects = from_logit(middle + step / 2, *ends) - from_logit(middle - step / 2, *ends)
            kinds["effect"] = Quantity(effects, (f"{name}_contrast",))
            kinds["logit_effect"] = Quantity(step, (f"{name}_contrast",))
        if len(cells := design.cells(name)) > 1:
            logits = np.tensordot(own, np.stack([row[: len(rows)] for row in cells.values()], -1), 2)
            kinds["by_cell"] = Quantity(from_logit(logits, *ends), (f"{name}_cell",))
        found |= {(name, kind): quantity for kind, quantity in kinds.items()}
    return found


def reliability(draws: Float[np.ndarray, "chains draws subjects"]) -> float:
    """The share of the variance between subjects that their posterior means hold."""
    deviations = draws - draws.mean(-1, keepdims=True)
    return float(deviations.mean((0, 1)).var() / deviations.var(-1).mean())


def identification(
    logits: dict[str, Float[np.ndarray, " draws"]], subjects: dict[str, np.ndarray], priors: dict[str, Prior]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The parameters that the data do not identify, and sentences on those and on unreliable ones.

    `logits` holds the typical subject's, and `subjects` the draws of everyone's values.
    """
    kept = {name: draws.var() / priors[name].scale ** 2 for name, draws in logits.items()}
    vague, names, notes = [name for name in kept if kept[name] >= UNIDENTIFIED], [], []
    for name, own in logits.items():
        others = [other for other in logits if other != name and (name in vague or other in vague)]
        partners = [other for other in others if abs(np.corrcoef(own, logits[other])[0, 1]) >= _TRADED]
        # A prior may also be kept because it was narrow, but then the data still tell subjects apart.
        share = reliability(subjects[name])
        if partners or (name in vague and share < _RELIABLE):
            names.append(name)
            cause = f"its typical value keeps {min(kept[name], 1):.0%} of its prior variance"
            cause = f"it trades off against {' and '.join(partners)}" if partners else cause
            notes.append(
                f"The data cannot identify {name}: {cause}, so its estimates mostly repeat the prior. "
                "Hold it with fixed, or use a task in which it matters."
            )
        elif share < _UNRELIABLE:
            notes.append(
                f"The data hardly tell subjects apart in {name} (reliability {share:.2f}): they differ too "
                "little, or have too few trials."
            )
    return tuple(names), tuple(notes)
