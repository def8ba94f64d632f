"""The pytest plugin, which collects each rollout of a task as a test item.

Every pytest run loads `entry`, `hooks`, `hookspecs`, `fixtures`, `options`, `arguments`, `recognise`,
`activation` and `compat`, which need only pytest and the standard library. The rest is imported when a task,
one of our options or one of our fixtures turns up.

Where to start reading:

- `options`: how an option reaches a rollout, and how to add one.
- `collection`: how folders become items.
- `items`: how an item's rollout starts, and how its reward becomes a pass or a failure.
- `session`: the controller and the runners. `channel` lists the messages between them.
"""
