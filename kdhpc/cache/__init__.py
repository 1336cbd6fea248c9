"""The cache of a teacher's targets: its format, and how it is planned, written and read."""
