"""Checks and times the fast paths on this machine, offline, with random weights and tokens."""
