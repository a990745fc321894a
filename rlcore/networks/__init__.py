"""Calling the user's modules, and the copies of them that ensembles and targets need."""
