from telicjax.bottleneck.goals import EfficiencyCurve, GoalClusters, cluster_goals, efficiency_curve
from telicjax.bottleneck.multivariate import MultivariateBottleneck, multivariate_bottleneck
from telicjax.bottleneck.plain import Bottleneck, bottleneck_curve, information_bottleneck

__all__ = [
    "Bottleneck",
    "EfficiencyCurve",
    "GoalClusters",
    "MultivariateBottleneck",
    "bottleneck_curve",
    "cluster_goals",
    "efficiency_curve",
    "information_bottleneck",
    "multivariate_bottleneck",
]
