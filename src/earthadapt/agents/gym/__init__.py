"""EO-Gym: an agent that calls tools."""
