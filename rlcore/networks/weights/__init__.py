"""Targets and twins: other tensors for the user's module, and the replicas that compute with them."""
