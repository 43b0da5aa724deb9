"""Relevant information: the policies that take the least information for their utility."""
