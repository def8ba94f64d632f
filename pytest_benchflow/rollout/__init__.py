"""One rollout, from preflight to its result. Start reading at `run_attempt`."""
