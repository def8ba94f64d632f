"""Grading changed copies of the oracle's work, to show how good a task's verifier is.

Once for each task in a run, and shared by its workers (`shared_recording.py`):

1. `recording.py` runs the oracle and grades it. It copies what the oracle changed and what the verifier
   installed, which `rollout/path_kinds.py` tells apart, and notes the `services.py` that were left running.
2. `preparing.py` finds the quickest way to rebuild that state that still passes, and has `choosing.py` list
   the edits.

For each mutant, `grading.py` has `rebuilding.py` start a sandbox in that state with one edit, and grades it.
"""
