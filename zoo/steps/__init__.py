"""The pure steps, for callers who write their own loop."""
