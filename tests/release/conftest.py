import pytest
from parts import declare_parts
from projects import SHOP


def _release_shop(scratch):
    scratch.write(SHOP).release()


def _release_parts(scratch):
    declare_parts(scratch).release()


@pytest.fixture
def released_shop(built):
    """The shop after its first release."""
    return built(_release_shop)


@pytest.fixture
def released_parts(built):
    """The project with the type Part after its first release."""
    return built(_release_parts)
