"""Every short cut past a module's ordinary call, and the use of torch's and tensordict's private names for it."""
