"""Learning from demonstrations and from goals, and an exploration bonus."""
