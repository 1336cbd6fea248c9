"""A small array stage before `prepare`, which writes the data's answers in capitals. A test puts it in kdhpc/stages."""

import json

from kdhpc.files import key_of, new_file
from kdhpc.pipeline.stage import DATA, ArrayProgress, Sources, Stage
from kdhpc.progress import Progress
from kdhpc.spec.sections import DataSettings

PARTS = 4


class Shout(Stage):
    kind, is_array = "shout", True

    def reads(self):
        return []

    def makes(self):
        return [DATA]

    def sources(self):
        return Sources(data=[self.job.data])

    def folders(self):
        return [self.store / f"shouted-{key_of(self.inputs.data_digest(self.job.data))}"]

    def links(self):
        return {self.output / "shouted": self.folders()[0]}

    def made_of(self, data):
        return DataSettings.model_validate(data.model_dump(exclude_unset=True) | {"path": str(self.folders()[0])})

    def missing(self, task=0, tasks=1):
        return [part for part in range(task, PARTS, tasks) if not (self.folders()[0] / f"{part}.jsonl").exists()]

    def is_done(self):
        return not self.missing()

    def pending(self, tasks):
        return [task for task in range(tasks) if self.missing(task, tasks)]

    def array_progress(self):
        return ArrayProgress(PARTS - len(self.missing()), PARTS, "parts", len(self.missing()), "parts")

    def run(self, mesh, task, tasks):
        [file] = self.inputs.data_files(self.job.data)
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        for row in rows:
            row["messages"][-1]["content"] = row["messages"][-1]["content"].upper()
        progress = Progress(len(self.missing(task, tasks)), "parts")
        for part in self.missing(task, tasks):
            with new_file(self.folders()[0] / f"{part}.jsonl") as temporary:
                temporary.write_text("".join(json.dumps(row) + "\n" for row in rows[part::PARTS]))
            progress.advance()
