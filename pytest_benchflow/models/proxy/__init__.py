"""The proxy through which a rollout calls its models. It adds the key, counts usage, records and replays."""
