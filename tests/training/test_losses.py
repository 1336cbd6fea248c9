"""Every loss, in value and gradient, against dense float64 arithmetic."""

import math

import pytest
import torch

from kdhpc.cache.top_k import Sparse
from kdhpc.errors import KdhpcError
from kdhpc.model.head import Head
from kdhpc.spec.sections import LossTerm
from kdhpc.training import losses
from kdhpc.training.losses import LEAST_LOGPROB, HeadLoss, HiddenLoss, Targets

ROWS, VOCABULARY, CPU = 23, 40, torch.device("cpu")
KINDS = ["forward_kl", "reverse_kl", "jsd"]


@pytest.fixture(autouse=True, params=[2, 8], ids=["in slices", "whole chunks"])
def several_chunks(monkeypatch, request):
    monkeypatch.setattr("kdhpc.model.head.chunk_rows", lambda *_: 4)
    monkeypatch.setattr("kdhpc.model.head.LOGITS_IN_A_CORE", request.param * VOCABULARY // torch.get_num_threads())
    torch.manual_seed(0)


def reference(kind, p, q, beta):
    def kl(a, b):
        return torch.where(a > 0, a * (a.clamp(min=1e-300).log() - b.clamp(min=1e-300).log()), 0).sum()

    mixture = beta * p + (1 - beta) * q
    return {"forward_kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)}[
        kind
    ]


def sparse_of(probabilities, widths):
    values, ids = probabilities.topk(int(widths.max()))
    used = torch.arange(ids.shape[1]) < widths[:, None]
    remaining = probabilities.scatter(1, torch.where(used, ids, ids[:, :1]), 0).sum(1)
    return Sparse((ids * used).int(), (values * used).log().float(), remaining.log().float())


def lumped(probabilities, sparse):
    top_k = probabilities.gather(1, sparse.ids.long()) * (sparse.logprobs > -math.inf)
    return torch.cat([top_k, 1 - top_k.sum(1, keepdim=True)], 1)


class Case:
    def __init__(self, teacher_vocabulary=VOCABULARY):
        self.hidden, self.weight = torch.randn(ROWS, 8), torch.randn(VOCABULARY, 8) / 2
        self.bias, self.labels = torch.randn(VOCABULARY), torch.randint(VOCABULARY, (ROWS,))
        self.teacher_hidden, self.teacher = (
            torch.randn(ROWS, 12),
            Head(torch.randn(teacher_vocabulary, 12) / 2, scale=1.3),
        )
        self.teacher_logits = 1.3 * self.teacher_hidden.double() @ self.teacher.weight.double().T

    def compare(self, terms, targets, expected):
        """`expected` takes the student's float64 logits."""
        ours = [tensor.clone().requires_grad_() for tensor in (self.hidden, self.weight, self.bias)]
        head = Head(ours[1], ours[2], scale=0.8, softcap=6.0)
        total, each = HeadLoss(terms, CPU)(ours[0], head, targets, self.teacher)
        plain = [tensor.double().requires_grad_() for tensor in (self.hidden, self.weight, self.bias)]
        wanted = expected(6 * torch.tanh((plain[0] @ plain[1].T + plain[2]) * 0.8 / 6))
        torch.testing.assert_close(total.double(), wanted, rtol=1e-5, atol=1e-5)
        for got, want in zip(torch.autograd.grad(3 * total, ours), torch.autograd.grad(3 * wanted, plain), strict=True):
            torch.testing.assert_close(got.double(), want, rtol=1e-4, atol=1e-4)
        return each


def term(kind, **settings):
    return LossTerm(kind=kind, **settings, **({"beta": 0.3} if kind == "jsd" else {}))


@pytest.mark.parametrize("temperature", [1.0, 2.5, 0.7])
@pytest.mark.parametrize("kind", KINDS)
def test_sparse_divergences_treat_the_remaining_mass_as_one_more_outcome(kind, temperature):
    case = Case()
    p = (case.teacher_logits / temperature).softmax(1)
    sparse = sparse_of(p, torch.randint(1, 9, (ROWS,)))

    def expected(logits):
        return temperature**2 * reference(
            kind, lumped(p, sparse), lumped((logits / temperature).softmax(1), sparse), 0.3
        )

    case.compare({kind: term(kind, temperature=temperature)}, Targets(case.labels, {temperature: sparse}), expected)


@pytest.mark.parametrize("teacher_vocabulary", [VOCABULARY, VOCABULARY + 8, VOCABULARY - 4])
@pytest.mark.parametrize("temperature", [1.0, 2.5])
@pytest.mark.parametrize("kind", KINDS)
def test_exact_divergences_span_all_of_the_students_ids(kind, temperature, teacher_vocabulary):
    case = Case(teacher_vocabulary)

    def expected(logits):
        p, q = ((side[:, :VOCABULARY] / temperature).softmax(1) for side in (case.teacher_logits, logits))
        p = torch.nn.functional.pad(p, (0, VOCABULARY - p.shape[1]), value=math.exp(LEAST_LOGPROB))
        return temperature**2 * reference(kind, p, q, 0.3)

    terms = {kind: term(kind, temperature=temperature, exact=True)}
    case.compare(terms, Targets(case.labels, last_hidden=case.teacher_hidden), expected)


@pytest.mark.parametrize("top_k", [VOCABULARY, VOCABULARY + 3])
@pytest.mark.parametrize("temperature", [1.0, 2.5])
@pytest.mark.parametrize("kind", KINDS)
def test_top_k_of_all_of_the_students_ids_give_the_exact_divergence(kind, temperature, top_k):
    """The remaining mass is then the teacher's padding. Some of the top-k may be of ids that the student lacks, too."""
    case = Case(VOCABULARY + 8)
    whole = (case.teacher_logits / temperature).log_softmax(1).float()
    logprobs, ids = whole[:, :top_k].sort(descending=True)
    sparse = Sparse(ids.int(), logprobs, whole[:, top_k:].logsumexp(1))

    def expected(logits):
        p, q = ((side[:, :VOCABULARY] / temperature).softmax(1) for side in (case.teacher_logits, logits))
        return temperature**2 * reference(kind, p, q, 0.3)

    case.compare({kind: term(kind, temperature=temperature)}, Targets(case.labels, {temperature: sparse}), expected)


def scaled_entropy(chunk, settings):
    logq = chunk.logits.log_softmax(-1)
    return -(logq.exp() * logq).sum(-1) * settings.options["scale"]


def one_number(chunk, settings):
    return chunk.logits.sum()


def test_a_weighted_sum_with_a_loss_of_ones_own_logs_each_term_apart():
    case = Case()
    terms = {
        "ce": term("ce", weight=0.25),
        "own": term(f"{__name__}:scaled_entropy", weight=2, options={"scale": 0.5}),
        "watched": term("forward_kl", weight=0, exact=True),
    }
    parts = []

    def expected(logits):
        q = logits.softmax(1)
        parts.append(-q[torch.arange(ROWS), case.labels].log().sum())
        parts.append(-(q * q.log()).sum() * 0.5)
        parts.append(reference("forward_kl", case.teacher_logits.softmax(1), q, 0))
        return 0.25 * parts[0] + 2 * parts[1]

    each = case.compare(terms, Targets(case.labels, last_hidden=case.teacher_hidden), expected)
    torch.testing.assert_close(each, torch.stack(parts).float())


def without_the_last_token(chunk, settings):
    assert chunk.logits.dtype == torch.float32
    chunk.logits[:, -1] = -1e4
    return chunk.outcomes(1.0, False)[0].softmax(-1)[:, -1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loss_of_ones_own_may_change_the_logits_that_its_outcomes_come_from(dtype):
    hidden, head = torch.randn(ROWS, 8, dtype=dtype, requires_grad=True), Head(torch.randn(3, 8, dtype=dtype))
    sparse = Sparse(torch.tensor([[0, 1]] * ROWS), torch.full((ROWS, 2), -1.0), torch.full((ROWS,), -1.0))
    loss = HeadLoss({"own": term(f"{__name__}:without_the_last_token")}, CPU)
    assert (
        loss(hidden, head, Targets(torch.zeros(ROWS).long(), {1.0: sparse}))[0] == 0
    )  # the remaining mass is that token


def test_a_loss_of_ones_own_must_give_a_value_for_each_row():
    with pytest.raises(KdhpcError, match="one value for each row"):
        Case().compare({"own": term(f"{__name__}:one_number")}, Targets(torch.zeros(ROWS).long()), None)


def test_targets_without_a_normaliser_are_compared_over_their_top_k():
    case = Case()
    values, ids = case.teacher_logits.topk(5)
    sparse = Sparse(ids.int(), values.log_softmax(1).float(), torch.full((ROWS,), -math.inf))
    case.compare(
        {"kl": term("forward_kl")},
        Targets(case.labels, {1.0: sparse}, normalised=False),
        lambda logits: reference("forward_kl", values.softmax(1), logits.gather(1, ids).softmax(1), 0),
    )


@pytest.mark.parametrize("width", [3, VOCABULARY])  # with all ids the remaining mass is -inf
@pytest.mark.parametrize("sharpness", [1, 30])  # where one minus the top-k mass has no digits left
@pytest.mark.parametrize("kind", KINDS)
def test_a_student_that_is_the_teacher_has_no_loss_and_no_gradient(kind, sharpness, width):
    hidden, weight = (torch.randn(ROWS, 8) * sharpness).requires_grad_(), torch.randn(VOCABULARY, 8)
    sparse = sparse_of((hidden.detach().double() @ weight.double().T).softmax(1), torch.full((ROWS,), width))
    total, _ = HeadLoss({kind: term(kind)}, CPU)(hidden, Head(weight), Targets(torch.zeros(ROWS).long(), {1.0: sparse}))
    assert abs(total) < 1e-4
    assert torch.autograd.grad(total, hidden)[0].abs().max() < 1e-4


def test_jsd_of_nearly_equal_bfloat16_models_is_not_negative():
    hidden, head = torch.randn(ROWS, 8).bfloat16(), Head(torch.randn(VOCABULARY, 8).bfloat16())
    targets = Targets(torch.zeros(ROWS).long(), last_hidden=hidden * 1.01)
    assert 0 < HeadLoss({"jsd": term("jsd", exact=True)}, CPU)(hidden, head, targets, head)[0] < 0.01


@pytest.mark.parametrize("teacher_width", [8, 12])
@pytest.mark.parametrize("distance", ["l1", "mse", "cosine"])
def test_hidden_distances(distance, teacher_width, monkeypatch):
    monkeypatch.setattr(losses, "HIDDEN_ROWS", 7)
    loss = HiddenLoss(LossTerm(kind="hidden", layers={0: 1, 1: 3}, distance=distance), 8, teacher_width)
    student = {layer: torch.randn(ROWS, 8, requires_grad=True) for layer in (0, 1)}
    teacher = {layer: torch.randn(ROWS, teacher_width).bfloat16() for layer in (1, 3)}
    matrices = list(loss.parameters())
    assert len(matrices) == (0 if teacher_width == 8 else 2)
    wanted = 0
    for ours, theirs in ((0, 1), (1, 3)):
        a, b = (
            student[ours].double() @ (matrices[ours] if matrices else torch.eye(8)).double().T,
            teacher[theirs].double(),
        )
        cosine = (a * b).sum(1) / a.norm(dim=1) / b.norm(dim=1)
        wanted += {"l1": (a - b).abs().mean(1), "mse": ((a - b) ** 2).mean(1), "cosine": 1 - cosine}[distance].sum() / 2
    got, leaves = loss(student, teacher), [*student.values(), *matrices]
    torch.testing.assert_close(got, wanted.float())
    torch.testing.assert_close(torch.autograd.grad(got, leaves), torch.autograd.grad(wanted, leaves))
