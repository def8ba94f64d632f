"""The workspace, the folder that the agent works in: what it held before, what changed, and saving it."""
