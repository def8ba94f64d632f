"""Tasks as environments for other projects' trainers: `episodes.py` runs them, for TRL and for OpenEnv."""
