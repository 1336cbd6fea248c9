"""Reads what a job left in its folder."""

import json

import numpy as np
import torch
from safetensors.torch import load_file


def arm_folder(job, arm):
    return (job.parent / "out" / "arms" / arm).resolve()


def lines(job, arm, log="metrics.jsonl"):
    return [json.loads(line) for line in (arm_folder(job, arm) / log).read_text().splitlines()]


def column(job, arm, name="loss", log="metrics.jsonl"):
    return np.array([line[name] for line in lines(job, arm, log)])


def weights(job, arm, which="model"):
    return load_file(arm_folder(job, arm) / which / "model.safetensors")


def report(job):
    return json.loads((job.parent / "out" / "report.json").read_text())["arms"]


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert all(torch.equal(first[name], second[name]) for name in first)
