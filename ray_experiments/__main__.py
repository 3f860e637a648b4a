from ray_experiments.cli import main

main()
