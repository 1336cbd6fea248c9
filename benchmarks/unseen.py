"""Teach and train on files and models that no setting was tuned on. Keep it so."""

from collections.abc import Iterator

from benchmarks import baselines
from benchmarks.harness import Bench, Result, in_fresh_process
from benchmarks.teach import PLAIN, TUNED
from benchmarks.workloads import TOKENIZER, Workload, job, teach_rate, tokens, train_rate

ALPACA = Workload("Alpaca", "layouts/alpaca.json", "qwen2_5", (32, 1000))
OPENHANDS = Workload("OpenHands", "layouts/openhands.json", "qwen2_5", (2, 1000), cpu_tokens=12288)
REAL_MODELS = f"teacher.model={TOKENIZER}", "student.model=HuggingFaceTB/SmolLM2-135M"


def measure(bench: Bench) -> Iterator[Result]:
    real = () if bench.gpu or bench.small else REAL_MODELS
    for workload, models, plain in (ALPACA, real, True), (OPENHANDS, (), False):
        path, name = job(bench, workload, *models), PLAIN if plain else TUNED
        for stage, rate, option in ("teach", teach_rate, plain), ("train", train_rate, "plain" if plain else "tuned"):
            ours, seconds = rate(path), in_fresh_process(getattr(baselines, stage), path, option)
            work = f"{stage}, {workload.name}{', SmolLM2-135M' * bool(models)}"
            yield Result(work, ours.steady, tokens(path) / seconds, name, "tokens/s", 1, ours.note)
