import os
import secrets

import pytest

from storage import emulators

# `make test-stores` names them all. One that is named and cannot start fails its tests.
STORES = os.environ.get("CONTRACT_STORES", "folder moto").split()


@pytest.fixture(scope="module", params=STORES)
def emulator(request, tmp_path_factory):
    with getattr(emulators, request.param)(tmp_path_factory.mktemp(request.param)) as (base, variables):
        yield request.param, base, variables


@pytest.fixture
def kind(emulator):
    return emulator[0]


@pytest.fixture
def prefix(emulator, monkeypatch):
    """An empty prefix in each store."""
    _, base, variables = emulator
    emulators.point_at(monkeypatch, variables)
    return f"{base}/{secrets.token_hex(4)}"
