"""Several processes: how they talk, and how a model is replicated or sharded over them."""
