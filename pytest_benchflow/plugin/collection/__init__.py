"""Turning folders of tasks, skill evals and hosted environments into pytest items."""
