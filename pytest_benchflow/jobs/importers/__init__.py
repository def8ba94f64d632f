"""Readers that turn the rollouts in Harbor's and BenchFlow's job folders into our results."""
