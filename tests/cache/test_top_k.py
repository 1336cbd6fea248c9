import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kdhpc.cache.top_k import from_int8, ragged, read_sparse, to_int8, top_k_of_states
from kdhpc.model.head import Head
from kdhpc.spec.sections import Contents
from tests.cache.building import assert_sparse


def stored(logits, contents, vocabulary):
    dense = top_k_of_states(logits, Head(torch.eye(logits.shape[1])), contents, vocabulary)
    return ragged({name: tensor.numpy() for name, tensor in dense.items()}, slice(None), vocabulary)


def random_logits(seed, spread, rows=9, width=300):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)) * spread + 30


@settings(max_examples=60)
@given(
    seed=st.integers(0, 99),
    spread=st.sampled_from([0.1, 3, 40]),
    temperature=st.sampled_from([0.02, 0.5, 1, 4]),
    top_k=st.sampled_from([1, 7, 128, 400]),
    min_p=st.sampled_from([0, 1e-4, 0.3]),
    vocabulary=st.sampled_from([250, 300]),
)
def test_top_k_and_remaining_mass_are_exact_at_each_temperature(seed, spread, temperature, top_k, min_p, vocabulary):
    logits, contents = random_logits(seed, spread), Contents(top_k=top_k, min_p=min_p, temperatures=(temperature, 3))
    sparse = read_sparse(stored(logits, contents, vocabulary), contents, contents, temperature, slice(None))
    assert_sparse(sparse, logits, temperature, top_k, min_p, vocabulary, slack=1e-6)


def test_a_temperature_reads_the_same_whatever_else_is_stored():
    logits, alone, many = random_logits(0, 4), Contents(), Contents(temperatures=(0.1, 5))
    first, second = (read_sparse(stored(logits, c, 300), c, c, 1, slice(None)) for c in (alone, many))
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_a_richer_part_is_narrowed_and_the_rest_joins_the_remaining_mass(temperature):
    logits, rich = random_logits(1, 3), Contents(top_k=200, min_p=0, temperatures=(0.5, 2))
    sparse = read_sparse(stored(logits, rich, 300), rich, Contents(top_k=9, min_p=0.02), temperature, slice(2, 7))
    assert_sparse(sparse, logits[2:7], temperature, 9, 0.02, 300)


@pytest.mark.parametrize(("vocabulary", "id_bytes"), [(65_536, 2), (65_537, 4)])
def test_the_largest_id_survives(vocabulary, id_bytes):
    weight, contents = torch.zeros(vocabulary, 1), Contents()
    weight[-1] = 30
    dense = top_k_of_states(torch.ones(1, 1), Head(weight), contents, vocabulary)
    arrays = ragged({name: tensor.numpy() for name, tensor in dense.items()}, slice(None), vocabulary)
    assert arrays["ids"].itemsize == id_bytes
    assert read_sparse(arrays, contents, contents, 1, slice(None)).ids.tolist() == [[vocabulary - 1]]


def test_a_huge_channel_spoils_only_its_own_group_of_8_bit_states():
    states = random_logits(3, 1, width=96) - 30
    states[:, 5], states[0] = 20_000, 0
    restored = from_int8(*to_int8(states)).float()
    torch.testing.assert_close(restored[:, 32:], states[:, 32:], rtol=2**-8, atol=4 / 254)
    torch.testing.assert_close(restored[:, 5], states[:, 5], rtol=2**-7, atol=0)
