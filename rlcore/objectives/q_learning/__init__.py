"""Losses for a network that has a value for each action."""
