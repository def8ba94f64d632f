"""Pinning a finished rollout's work as a stored solution of its task.

`work` reads the work from the rollout's folder, `script` writes the `solve.sh` that does it again, and `pin`
puts that into the task.
"""
