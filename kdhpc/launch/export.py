"""A run as plain sbatch scripts, and a submit.sh that needs nothing but bash and SLURM."""

import re
import shlex
from pathlib import Path

from kdhpc.errors import KdhpcError
from kdhpc.files import new_file
from kdhpc.launch.batch import CONTINUED
from kdhpc.launch.jobs import JobMaker, StageJob, array_size, dependency, prerequisites, unfinished_stages
from kdhpc.launch.records import job_name
from kdhpc.launch.scheduler import INHERITED, KEPT

MARK = "# Written by `kdhpc sbatch`."
SUBMIT_HEAD = """\
#!/bin/bash
{mark} Queues the scripts beside it, joined by dependencies.
# Running it again is safe: stages that have finished meanwhile end at once.
set -euo pipefail
cd "$(dirname "$0")"
records={records}

# These would override the scripts' options, or describe a job that this shell is inside of.
inherited={inherited}
kept={kept}
for name in $(compgen -e); do
    if [[ $name =~ $inherited && ! $name =~ $kept ]]; then unset "$name"; fi
done

names=$(squeue --me --all --noheader --format=%j)
if grep -q -F -e {tag} <<<"$names"; then
    echo "Jobs of this run are still in the queue. Let them end, or cancel them." >&2
    exit 1
fi

# queue SCRIPT TASKS DEPENDENCY RECORD: prints the job id. `kdhpc status` reads the record.
queue() {{
    local job{room}
    job=$(sbatch --parsable ${{3:+"--dependency=$3"}} "./$1") || return
    job=${{job%%;*}}
    printf '%s\\n' "$4" >"$records/.$job" && mv "$records/.$job" "$records/$job.json"
    echo "$1: job $job" >&2
    echo "$job"
}}
"""
WAIT_FOR_ROOM = """
    while (($(squeue --me --all --array --noheader | wc -l) + $2 > {limit})); do
        echo "$1: waiting for room under the limit of {limit} jobs" >&2
        sleep 30
    done"""


def _script(job: StageJob) -> str:
    task = '"${tasks[SLURM_ARRAY_TASK_ID]}"' if len(job.indices) > 1 else job.indices[0]
    frozen, *others = job.arguments
    arguments = ["-u -m kdhpc.launch.rank", shlex.quote(frozen), f"{shlex.join(others)} --task={task}"]
    return job.batch.script(CONTINUED.join(arguments), MARK)


def scripts_of(maker: JobMaker) -> dict[str, str]:
    """By file name, for the stages that are unfinished."""
    run, site = maker.run, maker.site
    stages = unfinished_stages(run)
    scripts: dict[str, str] = {}
    variables: dict[str, list[str]] = {}
    lines = []
    for stage in stages:
        tasks = array_size(site, len(stages) - 1) if stage.kind == "teach" else 1
        needs, after = ([job for name in names for job in variables.get(name, [])] for names in prerequisites(stage))
        own = variables[stage.name] = []
        for job in maker.jobs(stage, run.unfinished_tasks(tasks) if stage.kind == "teach" else [0], tasks):
            number, words = len(scripts) + 1, re.sub(r"[^A-Za-z0-9]+", "_", stage.name)
            file, variable = f"{number:02}-{words.replace('_', '-')}.sbatch", f"{words}_{number}"
            scripts[file] = _script(job)
            waits_for = dependency(needs, after + (own if site.array.throttle else []))
            call = f'queue {file} {len(job.indices)} "{waits_for}"{CONTINUED}{shlex.quote(job.record)}'
            lines.append(f"{variable}=$({call})")
            own.append(f"${variable}")
    head = SUBMIT_HEAD.format(
        mark=MARK,
        records=shlex.quote(str(maker.place.folder)),
        inherited=shlex.quote(INHERITED),
        kept=shlex.quote(KEPT),
        tag=job_name(run.output, ""),
        room=WAIT_FOR_ROOM.format(limit=site.max_queued) if site.max_queued else "",
    )
    return scripts | {"submit.sh": "\n".join([head, *lines, ""])}


def write_scripts(scripts: dict[str, str], folder: Path) -> None:
    """Replaces an earlier export, and no file of the user's."""
    found = [*folder.glob("*.sbatch"), *folder.glob("submit.sh")]
    ours = [path for path in found if MARK.encode() in path.read_bytes()]
    if clash := [path for path in found if path.name in scripts and path not in ours]:
        raise KdhpcError(f"{clash[0]} was not written by kdhpc, and would be replaced. Choose another folder.")
    for path in ours:
        path.unlink()
    for name, text in scripts.items():
        with new_file(folder / name) as temporary:
            temporary.write_text(text, encoding="utf-8")
            temporary.chmod(temporary.stat().st_mode | 0o110)
