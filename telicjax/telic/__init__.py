"""Experiences, their information projection, goals and controllability."""
