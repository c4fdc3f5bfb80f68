"""GGUF files: finding, reading and writing them, with their tokenizers."""
