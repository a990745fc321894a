"""Policy gradients on fresh data: PPO, A2C and REINFORCE."""
