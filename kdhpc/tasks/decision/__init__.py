"""Decisions: a probability for each option of a question, with no text generated."""
