"""What runs a loss for a long time: the learner, checkpoints, many processes, and exported policies."""
