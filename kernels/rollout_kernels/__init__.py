"""The device side of rollout: one `Backend` protocol and its implementations, imported only when chosen."""
