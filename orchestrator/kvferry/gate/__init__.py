"""Proves that a server's answers are right. Importing this package loads nothing heavy."""
