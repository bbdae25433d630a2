import os
from pathlib import Path

import pytest

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def test_data():
    """Third-party tokenizers, vocabularies and texts, which are not part of the repository."""
    if "RUSHLIGHT_TEST_DATA" not in os.environ:
        pytest.skip("RUSHLIGHT_TEST_DATA is not set")
    return Path(os.environ["RUSHLIGHT_TEST_DATA"])


@pytest.fixture(scope="session", params=["numpy", "native"])
def backend(request):
    return request.param
