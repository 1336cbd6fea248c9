"""Attention over a token forest, three ways. Tensors are [1, nodes, heads, size] in all of them."""
