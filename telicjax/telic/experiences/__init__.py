"""The kinds of distribution over experiences."""
