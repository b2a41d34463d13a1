"""The Docker target: a Compose file for each host. Docker restarts what ends."""
