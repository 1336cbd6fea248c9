"""All that kdhpc changes in its libraries, or uses of their private names: one file for each library."""
