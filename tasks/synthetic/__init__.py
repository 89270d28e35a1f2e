"""Tasks whose samples are generated. Each one isolates something that a model must be able to do."""
