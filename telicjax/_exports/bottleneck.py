from telicjax.bottleneck.goals import EfficiencyCurve, GoalClusters, cluster_goals, efficiency_curve
from telicjax.bottleneck.multivariate import MultivariateBottleneck, multivariate_bottleneck
from telicjax.bottleneck.plain import Bottleneck, bottleneck_curve, information_bottleneck
from telicjax.bottleneck.practice import learn_to_arrive
from telicjax.bottleneck.skills import Options, cluster_policies, subgoal_options
from telicjax.io.joints import Joint, read_joint

__all__ = [
    "Bottleneck",
    "EfficiencyCurve",
    "GoalClusters",
    "Joint",
    "MultivariateBottleneck",
    "Options",
    "bottleneck_curve",
    "cluster_goals",
    "cluster_policies",
    "efficiency_curve",
    "information_bottleneck",
    "learn_to_arrive",
    "multivariate_bottleneck",
    "read_joint",
    "subgoal_options",
]
