"""Policies and goals learned by gradient."""
