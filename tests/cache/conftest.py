import pytest

from tests.cache.building import build, make_setup, random_trees


@pytest.fixture(scope="session")
def teacher(tiny_models):
    return tiny_models[0]


@pytest.fixture(scope="session")
def full_cache(teacher, tmp_path_factory):
    """With everything that a cache can hold. Tests must not change it."""
    contents = dict(top_k=40, min_p=3e-3, temperatures=(2,), last_hidden=True, layers=(-1, 2), positions="all")
    return build(make_setup(tmp_path_factory.mktemp("full"), teacher, random_trees(10), **contents))
