"""From users' files and published surveys to points with labels."""
