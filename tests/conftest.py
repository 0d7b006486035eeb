import pytest
from hypothesis import settings

from virreq_sdk import Recognizer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.bundles"]


@pytest.fixture(scope="session")
def recognizer():
    """The default bundle on the CPU. The first run builds it into the user's cache."""
    return Recognizer.load(device="cpu")
