"""Gathers what the report shows."""

from kdhpc.pipeline.run import Run
from kdhpc.stages.report import report


def write_report(run: Run) -> None:
    stage = run.stage("report")
    complete = run.is_done(run.stage("evaluate"))
    report(run.scorings(), run.output, run.stage_key(stage) if complete else None)
