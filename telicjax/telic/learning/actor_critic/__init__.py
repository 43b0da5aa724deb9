"""The one actor-critic: collect steps, find their advantages, tilt the policy toward an aim."""
