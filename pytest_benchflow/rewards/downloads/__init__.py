"""The cache of what verifiers download, for `--bench-verifier-cache`. docs/verifier-cache.md has the rules.

tools  apt, pip and uv: when each can be given a cache, and which of its files are downloads
store  the cache on the host
loan   a copy of it in a sandbox, for the length of one run of the verifier

`rollout/experiments/cache_filling.py` runs the untouched task to fill a cache that no control has.
"""
