"""Hierarchical fits of a learner, with effects of groups, conditions and covariates."""
