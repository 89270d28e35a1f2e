"""From keywords to one checked `Config`, and from that to a task and a model."""
