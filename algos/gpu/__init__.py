"""PPO for thousands of runs on one GPU, compiled with Triton. Start reading at `learner.py`."""
