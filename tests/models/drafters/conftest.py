import functools

import pytest
from models.drafters.tiny_heads import make_head


@pytest.fixture(scope="session")
def head(tmp_path_factory):
    return functools.cache(lambda name: make_head(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def drafting(tmp_path_factory):
    """The files of a model and a head that the engine's costs say is worth running."""

    def files(name):
        return make_head(name, tmp_path_factory.mktemp(name), for_engine=True).files("safetensors")

    return functools.cache(files)
