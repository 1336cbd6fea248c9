"""From a job file to its stages, their keys and the state of a run."""
