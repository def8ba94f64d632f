"""Hosted environments: those of Prime Intellect's Verifiers, which run under their own harness."""
