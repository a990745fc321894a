"""Losses for a fixed dataset with rewards."""
