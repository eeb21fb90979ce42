import os
import tempfile

import hypothesis
import pytest

from tests import corpus
from tests.minio import any_bucket, bucket, memory_bucket, minio  # noqa: F401
from tests.oracle import Oracle

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked heavy")


def pytest_configure(config):
    """Keep out of the user's cache directory. Libraries look it up at import, so a fixture is too late."""
    directory = tempfile.TemporaryDirectory(prefix="user-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(directory.cleanup)
    os.environ["XDG_CACHE_HOME"] = directory.name
    for name in ("SAVEDMODEL_CACHE", "SAVEDMODEL_CACHE_SIZE"):
        os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"oracle", "minio"} & set(item.fixturenames):
            item.add_marker(pytest.mark.heavy)
        if item.get_closest_marker("heavy") and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="needs a large oracle or a server: scripts/test --all"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    must_run = os.environ.get("CI") and item.config.getoption("--all")
    may_skip = report.skipped and (
        item.get_closest_marker("hardware") or corpus.ABSENT in str(report.longrepr)
    )
    if report.skipped and must_run and not may_skip:
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def oracle():
    runner = Oracle()
    yield runner
    runner.close()
