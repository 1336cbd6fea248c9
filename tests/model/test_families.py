import pytest
import torch

from tests.model import families
from tests.model.families import error, gradients, packed_logits, plain_logits


@pytest.mark.parametrize("family", families.FAMILIES)
def test_packs_give_the_plain_values_and_gradients(family, capsys):
    model, forest = families.model(family), families.trees()
    assert min(len(nodes) for nodes, _ in forest[0].paths()) > 20
    packed = families.verified(model)

    said = capsys.readouterr().out
    if family in families.ONE_PATH_AT_A_TIME:
        assert said.count("\n") == 1 and "one path at a time" in said and families.ONE_PATH_AT_A_TIME[family] in said
    else:
        assert said == "" and packed.method.shares_prefixes and packed.method.skips_unread

    expected = plain_logits(model, forest)
    wanted = gradients(model, expected)
    with torch.no_grad():
        assert error(packed_logits(packed, forest), expected) < 2e-5
    for checkpointing in False, True:
        packed.set_checkpointing(checkpointing)
        actual = packed_logits(packed, forest)
        assert error(actual, expected) < 2e-5
        got = gradients(model, actual)
        assert got.keys() == wanted.keys()
        largest = max(gradient.norm() for gradient in wanted.values())
        for name in wanted:
            assert (got[name] - wanted[name]).norm() < 1e-4 * wanted[name].norm() + 1e-6 * largest, name
