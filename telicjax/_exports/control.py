"""Goals, representations, policy families and controllability."""

from telicjax.telic.goals import Goal, MappedExperiences
from telicjax.telic.representation import Representation

__all__ = ["Goal", "MappedExperiences", "Representation"]
