"""A stand-in for AMD's `mori` package. Put this folder's parent on PYTHONPATH."""
