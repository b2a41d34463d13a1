"""Plans, and the targets that run them. This package knows processes, not models."""
