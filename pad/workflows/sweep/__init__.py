"""Many runs: planning them, and running them on one machine or through Slurm."""
