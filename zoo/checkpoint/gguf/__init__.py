"""GGUF files, read as the checkpoints that they were converted from. Only `files` loads without the `gguf` package."""
