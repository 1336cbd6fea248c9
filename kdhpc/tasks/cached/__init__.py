"""Distillation from a cache: the task that trains on it, and the scorer that measures against it."""
