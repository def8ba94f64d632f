"""The `modal` backend, whose sandboxes run on Modal's service."""
