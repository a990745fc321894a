"""The whole update as one graph: recorded from a real step, compiled by Inductor, and reused while nothing changes."""
