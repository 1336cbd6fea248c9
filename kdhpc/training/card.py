"""The model card of a saved student."""

import re
from pathlib import Path
from typing import Any

import yaml


def model_card(step: int, facts: dict[str, Any]) -> str:
    """`facts` go in a fenced block, so that names and settings stay text."""
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["kdhpc", "distillation"]}
    student = facts["origin"]["student"]
    if student["revision"] and not Path(student["model"]).is_absolute():
        header["base_model"] = student["model"]
    body = yaml.safe_dump({"saved_step": step, **facts}, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", body))])
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# A student trained with kdhpc\n\n"
        "It loads with `from_pretrained`. "
        f"The licences of its base model, teacher and data apply.\n\n## Origin\n\n{fence}yaml\n{body}{fence}\n"
    )
