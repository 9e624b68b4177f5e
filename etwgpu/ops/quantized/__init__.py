"""The ops of torchao and of `quantized_decomposed`."""
