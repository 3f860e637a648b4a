"""Studies on Ray clusters and on Slurm."""
