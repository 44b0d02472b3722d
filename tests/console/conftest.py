import shutil

import pytest
from office import OFFICE, serving
from projects import Scratch


@pytest.fixture(scope="session")
def built_office(tmp_path_factory):
    office = Scratch(tmp_path_factory.mktemp("office")).write(OFFICE)
    office.build()
    return office


@pytest.fixture
def office(built_office, tmp_path):
    return Scratch(shutil.copytree(built_office.root, tmp_path / "office"))


@pytest.fixture
def console(office):
    with serving(office) as client:
        yield client


@pytest.fixture
def proxy(office):
    with serving(office, proxy=True) as client:
        yield client
