"""What is believed about a population before its choices are seen."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from telicjax.behavior.learners.models import AbstractLearner

# A default on a bound has no logit, so the prior's centre stays this share of the range inside.
_MARGIN = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prior:
    """The prior of one parameter in `fit_population`, on its logit `u = log((θ - low) / (high - θ))`.

    Attributes:
        median: the prior median of a typical subject's value, in the parameter's own units. By default it is
            the default that the learner's class declares.
        scale: the standard deviation of the normal prior on that typical subject's logit.
        spread: the scale of the half-normal prior on the standard deviation of the subjects' logits.
        effect: the standard deviation of the normal prior, around 0, on a difference between two groups or
            conditions, on the slope for one standard deviation of a covariate, and on their interactions.
        condition_spread: the scale of the half-normal prior on the standard deviation, over subjects, of the
            difference between two conditions.

    Examples:
        >>> tx.Prior(median=5.0, effect=0.5)
        Prior(median=5.0, scale=1.5, spread=1.0, effect=0.5, condition_spread=1.0)
    """

    median: float | None = None
    scale: float = 1.5
    spread: float = 1.0
    effect: float = 1.0
    condition_spread: float = 1.0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if name == "median" and value is None:
                continue
            number = np.asarray(value).item() if np.ndim(value) == 0 else None
            if (
                not isinstance(number, Real)
                or not math.isfinite(number)
                or (name != "median" and number <= 0)
            ):
                kind = "finite" if name == "median" else "positive"
                raise ValueError(f"a prior's {name} must be a {kind} number, not {value!r}")
            object.__setattr__(self, name, float(number))


def to_logit(value: ArrayLike, low: float, high: float) -> np.ndarray:
    """A value's place between its bounds, on the whole line."""
    given = np.asarray(value, float)
    return np.log((given - low) / (high - given))


def from_logit(logit: ArrayLike, low: float, high: float) -> np.ndarray:
    """The inverse of `to_logit`."""
    from scipy.special import expit

    return np.minimum(low + (high - low) * expit(logit), high)


def require_names(argument: str, given: Sequence[str] | Mapping, known: Sequence[str], kind: str) -> None:
    """Raise unless every name given is known."""
    if unknown := [name for name in given if name not in known]:
        choices = f"the {kind} are {', '.join(known)}" if known else f"there are no {kind}"
        raise ValueError(f"{argument} names {unknown[0]!r}, but {choices}")


def complete_priors(
    model: AbstractLearner, names: Sequence[str], given: Mapping[str, Prior] | Prior | None
) -> dict[str, Prior]:
    """A prior with a median for each of the fitted parameters."""
    given = given if isinstance(given, Mapping) else dict.fromkeys(names, Prior() if given is None else given)
    require_names("priors", given, names, "fitted parameters")
    declared = {field.name: field.default for field in dataclasses.fields(model)}
    priors = {}
    for name in names:
        prior, (low, high) = given.get(name, Prior()), model.bounds[name]
        if not isinstance(prior, Prior):
            raise ValueError(f"the prior of {name} must be a Prior, such as Prior(effect=0.5), not {prior!r}")
        if prior.median is None:
            default, margin = declared.get(name), _MARGIN * (high - low)
            median = float(default) if isinstance(default, Real) else (low + high) / 2
            if not low < median < high:
                median = min(max(median, low + margin), high - margin)
            prior = dataclasses.replace(prior, median=median)
        elif not low < prior.median < high:
            raise ValueError(
                f"the prior median of {name} must lie strictly between {low} and {high}, not {prior.median}"
            )
        priors[name] = prior
    return priors
