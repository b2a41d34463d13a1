"""Compiles a checked setup into a plan."""
