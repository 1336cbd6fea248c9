"""Follows a submitted run to its end."""

import sys
import time

from kdhpc.errors import KdhpcError
from kdhpc.launch.jobs import JobMaker
from kdhpc.launch.scheduler import cancel_jobs
from kdhpc.launch.status import Standing, Survey, each_task, render
from kdhpc.launch.submit import submit_unfinished

LONGEST_PAUSE = 30.0  # seconds between two questions to the scheduler
SECONDS_BETWEEN_TABLES = 600  # in a log, while no stage changes its state
SECONDS_OF_SILENCE = 900  # that a restart of the scheduler may take


def _give_up_on_hopeless(survey: Survey) -> None:
    """Jobs that can never start would keep the others, and the wait, pending for ever."""
    entries = [(s.stage, entry) for s in survey.live() if (entry := survey.entry(s)) and entry.can_never_start]
    for stage, reason in sorted({(stage, entry.reason) for stage, entry in entries}):
        print(f"{stage} is cancelled, as it could never start: SLURM says {reason}. Correct the site file.")
    cancel_jobs(entry.job for _, entry in entries)


def follow(maker: JobMaker, later: list[str]) -> list[Standing]:
    """Shows the run until no job of it is left, and queues the stages in `later` as room is made."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    began = answered = printed = time.monotonic()
    shown: list[str] = []
    with Live(console=Console(force_terminal=sys.stdout.isatty()), auto_refresh=False, transient=True) as live:
        while True:
            try:
                survey = Survey(maker.run)
            except KdhpcError:
                if time.monotonic() - answered > SECONDS_OF_SILENCE:
                    raise
                time.sleep(LONGEST_PAUSE)
                continue
            answered, standings = time.monotonic(), survey.standings()
            if not later and len(survey.live()) == len(survey.superseded()):
                return standings
            _give_up_on_hopeless(survey)
            states = [task.state for task in each_task(standings)]
            if sys.stdout.isatty():
                live.update(Text(render(standings)), refresh=True)
            elif states != shown or answered - printed > SECONDS_BETWEEN_TABLES:
                print(f"{time.strftime('%F %T')}\n{render(standings)}", flush=True)
                shown, printed = states, answered
            time.sleep(min(LONGEST_PAUSE, 2 + (answered - began) / 60))
            if later:
                later = submit_unfinished(maker, print, only=later)
