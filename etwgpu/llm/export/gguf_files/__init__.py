"""GGUF files as checkpoints. llama.cpp's converter renames and rearranges a model, which is undone here."""
