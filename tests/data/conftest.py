import functools

import pytest

from tests.data.helpers import corpus_of, real_template, save_tokenizer


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A tokenizer folder whose template writes tools, calls, results and reasoning."""
    return save_tokenizer(tmp_path_factory.mktemp("qwen"), real_template("qwen3"))


@pytest.fixture
def prepared(tmp_path, qwen):
    return functools.partial(corpus_of, tmp_path, qwen)
