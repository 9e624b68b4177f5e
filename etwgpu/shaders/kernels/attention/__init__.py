"""The kernels of Attention: an online softmax over tiles of keys, so that scores are never stored."""
