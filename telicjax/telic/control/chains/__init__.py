"""The machinery of chains of waypoints."""
