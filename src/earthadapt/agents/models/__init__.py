"""What plays an episode, through Inspect AI."""
