"""Text generation: exports a Hugging Face model once, and decodes it with sampling on the GPU."""
