"""The files that users write, and how they are read."""
