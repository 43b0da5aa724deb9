"""Temporal goals and their automata."""
