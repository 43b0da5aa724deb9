"""Relevant information from samples: a goal-conditioned network and its defaults, by the actor-critic."""
