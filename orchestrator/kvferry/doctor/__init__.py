"""Inspects a node and the path that its KV caches take."""
