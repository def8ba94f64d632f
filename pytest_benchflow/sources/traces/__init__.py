"""Making tasks from traces, which are logs of what an agent did.

`parse` reads a trace, `files` works out the files that it wrote, `scrub` removes secrets, and `generate`
writes the task.
"""
