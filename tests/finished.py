"""One finished run of tiny models, which the tests of the report, `plan` and `clean` each take a copy of."""

import subprocess

import yaml

from tests import tiny

MARKUP = "<script>alert('x')</script> ✓"
ARMS = {"sft": {"loss": {"ce": 1}}, "kd<b>": {"loss": {"forward_kl": 1}, "seeds": [0, 1], "train": {"lr": 0.01}}}


def rows(count):
    made = tiny.dialogues(count)
    for number, row in enumerate(made):
        row["messages"][-1]["content"] += MARKUP
        if number % 2:
            call = {"type": "function", "function": {"name": "find", "arguments": {"order": number}}}
            row["messages"][-1]["tool_calls"] = [call]
    return made


def finished_job(folder, tmp_path_factory, kdhpc, tiny_job):
    """The job file of a copy of that run in `folder`."""
    first = tmp_path_factory.getbasetemp() / "finished"
    if not (first / "out/report.json").exists():
        first.mkdir(exist_ok=True)
        tiny.write_jsonl(first / "data.jsonl", rows(40))
        kdhpc("run", tiny_job(first, arms=ARMS))
    subprocess.run(["cp", "-a", f"{first}/.", folder], check=True)  # keeps the hard links
    for path in [folder / "job.yaml", *folder.glob("out/store/jobs/*.yaml")]:
        path.write_text(path.read_text().replace(str(first), str(folder)))
    return folder / "job.yaml"


def change(job, **sections):
    job.write_text(yaml.safe_dump(yaml.safe_load(job.read_text()) | sections, sort_keys=False))
