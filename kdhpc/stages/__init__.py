"""The stages, each a plain function of paths and settings."""
