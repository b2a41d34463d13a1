"""The router's decisions. Nothing here opens a socket or reads a clock."""
