"""Losses that learn a model of the environment, or learn inside one."""
