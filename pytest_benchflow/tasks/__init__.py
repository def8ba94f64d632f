"""Task folders: finding, loading, checking, converting and fetching them.

Start with `model.Task`, and with `load`, which lists the modules that make one. `check` is the linter,
`write` and `convert` produce task folders, and `datasets` fetches them.
"""
