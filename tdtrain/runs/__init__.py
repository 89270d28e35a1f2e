"""The run folder: what it holds, resuming it, and using a finished run."""
