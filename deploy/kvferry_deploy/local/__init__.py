"""The local target: every process on this machine, under one supervisor."""
