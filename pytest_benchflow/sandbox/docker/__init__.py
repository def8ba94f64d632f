"""The `docker`, `remote-docker` and `podman` backends.

Start at `provider`. It gets images from `images`, and starts a sandbox as one container (`container`) or as a
compose project (`stack`). `engine` is the client of the engine's API, and `gate` limits a sandbox's network.
"""
