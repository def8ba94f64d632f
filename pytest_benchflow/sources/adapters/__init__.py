"""Adapters, which convert other benchmarks into tasks."""
