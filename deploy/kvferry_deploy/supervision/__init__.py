"""The supervisor of the local, Ray and Slurm targets. Standard library only."""
