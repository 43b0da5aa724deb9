"""Studies of the paper on telic states."""
