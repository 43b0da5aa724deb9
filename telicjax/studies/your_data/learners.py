"""The learners that a study can be asked for: ours by name, and a user's as `FILE.py:CLASS`."""

from telicjax.behavior.learners.comparison import LEARNERS
from telicjax.behavior.learners.models import AbstractLearner
from telicjax.studies.runtime.user_code import load_code, names_code


def learner_name(source: str) -> str:
    """What tables and figures call the learner: a user's goes by its name in the file."""
    return source.rpartition(":")[2]


def load_learner(source: str) -> AbstractLearner:
    """The learner with this name, or the one that a user's class or function makes with no arguments."""
    if not names_code(source):
        if source not in LEARNERS:
            choices = f"{', '.join(LEARNERS)}, or your own as FILE.py:CLASS"
            raise ValueError(f"there is no learner named {source!r}; the choices are {choices}")
        return LEARNERS[source]()
    make = load_code(source, "class")
    try:
        learner = make()
    except TypeError as error:
        raise ValueError(
            f"{source} cannot be made without arguments ({error}); it needs the methods initial, logits and "
            "update, and each parameter declared as NAME: float = tx.parameter(default, low, high)"
        ) from error
    if not isinstance(learner, AbstractLearner):
        raise ValueError(f"{source} must extend telicjax.AbstractLearner")
    return learner
