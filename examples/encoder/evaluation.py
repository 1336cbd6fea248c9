"""Scores an encoder on held-out conversations. Login nodes import this module, so only `run` loads torch."""

from typing import TYPE_CHECKING

from pydantic import Field

from kdhpc.data.corpus import EVAL
from kdhpc.evaluations.evaluation import Evaluation, Model, Scores
from kdhpc.reporting.blocks import Section, Table, Text
from kdhpc.spec.arm import Needs
from kdhpc.spec.job import Job, Metric

if TYPE_CHECKING:
    from kdhpc.model.mesh import Mesh


class EncoderEvaluation(Evaluation):
    metrics = {
        "retrieval": Metric(True, "The share of texts whose embedding is nearest to the teacher's of the same text."),
        "cosine": Metric(True, "The cosine between the encoder's embedding of a text and the teacher's."),
    }

    retrieval_texts: int = Field(1000, gt=1)
    """The most held-out texts to score. It is a key of the job's `evaluate` section."""

    def needs(self, job: Job) -> Needs:
        return Needs(cache=True)  # of which it reads the layer that the encoder's arm has asked for

    def accepts(self, model: Model) -> bool:
        return (model.folder / "encoder.safetensors").is_file()

    def run(self, model: Model, mesh: "Mesh") -> Scores:
        """It is quick, so every rank scores all texts."""
        from torch.nn.functional import normalize

        from examples.encoder.model import Answers, Encoder

        answers = Answers(model.setup.cache, model.setup.arm.settings.layer)
        rows = answers.corpus.supervised_rows(EVAL)[: self.retrieval_texts]
        scores = Scores(extras={"layer": answers.layer})
        if not len(rows):
            return scores
        cosines = normalize(Encoder.load(model.folder)(answers.texts(rows))) @ normalize(answers.targets(rows)).T
        for number, (row, found) in enumerate(zip(rows, cosines, strict=True)):
            metrics = {"retrieval": (found.argmax() == number, 1), "cosine": (found[number], 1)}
            scores.add(str(answers.corpus.record(row)["group"]), metrics)
        return scores

    def sections(self, scores: dict[str, Scores], best: Model | None) -> list[Section]:
        rows = [
            [arm, one.extras["layer"], len(one.groups), one.means()["retrieval"], 1 / len(one.groups)]
            for arm, one in scores.items()
            if one.groups
        ]
        note = Text("Each encoder looks for the teacher's embedding of a held-out text among those of all of them.")
        return [Section("Text encoders", [note, Table(["arm", "layer", "texts", "retrieval", "by chance"], rows)])]
