"""One rollout, from preflight to its result. Start reading at `run.run_attempt`."""
