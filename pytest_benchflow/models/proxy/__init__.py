"""The proxy through which a rollout calls its models. It adds the key, counts usage, records and replays.

`model_proxy` is what the rest of the package uses. A call enters at `gateway`, and `relay` takes it to the
endpoint through `upstream` and back through `responder`. `faults` decides what failed calls mean for the
rollout, and `meter` counts and logs every call.
"""
