"""Measures many shapes of one topology. Importing this package loads nothing heavy."""
