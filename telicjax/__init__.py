"""telicjax: what a goal costs in information."""

from telicjax._exports.behavior import *
from telicjax._exports.bottleneck import *
from telicjax._exports.control import *
from telicjax._exports.relevance import *
from telicjax._exports.sampled import *
from telicjax.core.information import bits, entropy, kl, mutual_information
from telicjax.core.status import Status
from telicjax.policies.tabular import TabularPolicy
from telicjax.worlds.environment import Environment
from telicjax.worlds.grid import GridWorld
from telicjax.telic.experiences import AbstractExperiences
from telicjax.telic.finite import FiniteExperiences
from telicjax.telic.learning import LearnedPolicy, learn_policy
from telicjax.telic.markov import MarkovExperiences
from telicjax.telic.projection import Projection, project, telic_distance
from telicjax.telic.state import TelicState
from telicjax.io.results import load_results, save_results
from telicjax.policies.storage import load_policy, save_policy
from telicjax.sweeps.hosts import join_hosts
from telicjax.sweeps.run import sweep
from telicjax.telic.arrival import arrival_experiences
