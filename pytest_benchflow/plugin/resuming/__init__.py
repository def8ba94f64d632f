"""What lets `pytest-benchflow resume` finish a job: its stored arguments, and a run of just its plan."""
