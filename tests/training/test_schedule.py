import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kdhpc.spec.sections import TrainSettings
from kdhpc.training.schedule import Schedule


@given(st.integers(1, 60), st.integers(1, 17), st.integers(0, 2**32 - 1))
def test_each_epoch_takes_every_example_once_and_keeps_its_last_batch(examples, batch, seed):
    schedule = Schedule(TrainSettings(epochs=2, batch=batch, seed=seed), examples)
    batches = [schedule.batch(step) for step in range(1, schedule.steps + 1)]
    for epoch in (batches[: len(batches) // 2], batches[len(batches) // 2 :]):
        assert sorted(np.concatenate(epoch)) == list(range(examples))
        assert all(len(full) == batch for full in epoch[:-1])


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def order(step, **settings):
        return Schedule(TrainSettings(batch=50, **settings), 50).batch(step)

    assert order(2) == order(2, lr=1, steps=9)
    assert len({tuple(found) for found in (order(1), order(2), order(1, seed=1), order(2, seed=1))}) == 4


def test_warm_up_then_cosine_decay_to_the_floor_where_more_steps_stay():
    schedule = Schedule(TrainSettings(steps=8, warmup=3, lr_floor=0.2, more_steps=2), 10)
    half = 0.5**0.5 / 2
    expected = [0.25, 0.5, 0.75, 1, 0.2 + 0.8 * (0.5 + half), 0.6, 0.2 + 0.8 * (0.5 - half), 0.2, 0.2, 0.2]
    assert [schedule.rate(step) for step in range(1, schedule.steps + 1)] == pytest.approx(expected)
    assert Schedule(TrainSettings(steps=200, warmup=0.1), 10).warmup == 20
