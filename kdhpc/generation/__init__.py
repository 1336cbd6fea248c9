"""Sampling from a model: the decoders, episodes, the tools that they call, and the checks of their answers."""
