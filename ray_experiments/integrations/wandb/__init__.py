"""The Weights & Biases record of a study, made from its results directory."""
