"""From a policy module to its actions and their log-probabilities."""
