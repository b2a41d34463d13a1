"""The Slurm target: one job, whose batch script is the supervisor, and a step for each process."""
