"""The actor-critic behind `learn_from_rollouts`: collect steps, find their advantages, tilt the policy."""
