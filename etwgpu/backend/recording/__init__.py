"""From a model straight to a Graph, with no weights, no symbolic trace and no ExecuTorch pass.

A call is recorded at a few fixed sizes, and the numbers that differ between those become size arithmetic.
"""
