"""Maths on plain tensors. Internal: the public functions are in ``rlcore.objectives.value.functional``."""
