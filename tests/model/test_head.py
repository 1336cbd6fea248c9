import pytest
import torch

from kdhpc.model import head


@pytest.mark.parametrize(("width", "count"), [(1000, 3), (2048, 8), (70_000, 128), (100, 100)])
def test_top_k_by_group_maxima_is_exact(width, count):
    logits = torch.randn(2, width, generator=torch.Generator().manual_seed(1))
    logits[0, -count:] += 50  # in one group, and in the columns that fill no group
    values, ids = head._top_k_by_groups(logits, count)
    assert torch.equal(values, logits.topk(count).values) and torch.equal(logits.gather(1, ids), values)
