"""The parts of the `lm_eval` evaluation that import lm-evaluation-harness, which is an extra."""
