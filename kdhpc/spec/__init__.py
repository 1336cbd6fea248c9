"""Schemas of job and site files."""
