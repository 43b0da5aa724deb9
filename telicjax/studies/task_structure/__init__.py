"""Studies of the paper on task structure."""
