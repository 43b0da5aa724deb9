"""Studies of a user's tables."""
