"""EO-Gym, in which an agent answers by calling tools: the environment, its jobs and its metrics."""
