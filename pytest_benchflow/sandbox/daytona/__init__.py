"""The `daytona` backend, whose sandboxes run on Daytona's service."""
