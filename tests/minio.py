"""Buckets for tests and benchmarks. Every client has explicit credentials and a loopback endpoint.

The `bucket` fixture is a new bucket on a real MinIO, behind a `Proxy`, and makes a test heavy.
`memory_bucket` needs no server, and `any_bucket` runs a test on both.
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from tests.proxy import Proxy

ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
REGION = "us-east-1"
_INSTALLED = Path(__file__).parents[1] / ".cache" / "minio" / "bin"


def environment(endpoint):
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


def point_at(endpoint, monkeypatch):
    """Replace whatever cloud and proxy settings the developer has."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name, value in environment(endpoint).items():
        monkeypatch.setenv(name, value)


class Minio:
    def __init__(self, port):
        self.port, self.endpoint = port, f"http://127.0.0.1:{port}"

    def client(self, endpoint=None, connections=10):
        """A boto3 client, which seeds and inspects buckets without going through the product."""
        import boto3
        import botocore.config

        config = botocore.config.Config(proxies={}, max_pool_connections=connections, defaults_mode="legacy")
        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name=REGION)
        return session.client("s3", endpoint_url=endpoint or self.endpoint, config=config)


@contextlib.contextmanager
def running_minio(directory):
    binary = shutil.which("minio") or shutil.which("minio", path=_INSTALLED)
    if binary is None:
        raise FileNotFoundError("MinIO is missing. Run scripts/install-minio.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "HOME": str(directory),
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    log = directory / "minio.log"
    command = [binary, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(directory / "data")]
    with (
        log.open("wb") as output,
        subprocess.Popen(command, env=settings, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 60
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"MinIO did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield Minio(port)
        finally:
            server.kill()
            server.wait()
            shutil.rmtree(directory / "data", ignore_errors=True)


def _is_ready(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}/minio/health/cluster", timeout=5):
            return True
    except OSError:
        return False


class Bucket:
    """`bucket / "key"` is a URL. The other methods go around the product and the proxy."""

    def __init__(self, name, store, proxy=None):
        self.name, self.url, self.store, self.proxy = name, f"s3://{name}", store, proxy

    def __str__(self):
        """Any other text would be a relative path, and a save to it would land in the checkout."""
        return self.url

    def __truediv__(self, key):
        return f"{self.url}/{key}"

    def put(self, key, data):
        self.store.put(key, data)

    def get(self, key):
        return bytes(self.store.get(key).bytes())

    def keys(self):
        return sorted(each["path"] for each in self.store.list().collect())

    def upload(self, directory, prefix):
        for path in Path(directory).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(directory)}", path)
        return self / prefix


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        server.admin = server.client()
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """The environment points at `bucket.proxy`, for subprocesses too."""
    from obstore.store import S3Store

    name = f"test-{secrets.token_hex(6)}"
    minio.admin.create_bucket(Bucket=name)
    with Proxy(minio.port) as proxy:
        point_at(minio.endpoint, monkeypatch)
        direct = S3Store(name, client_options={"allow_http": True})
        point_at(proxy.endpoint, monkeypatch)
        yield Bucket(name, direct, proxy)


@pytest.fixture
def memory_bucket(monkeypatch):
    """obstore's own store in memory, for this process only."""
    from obstore.store import MemoryStore

    store = MemoryStore()
    point_at("http://127.0.0.1:9", monkeypatch)
    monkeypatch.setattr("formats.storage.cloud.clients.connect", lambda *args, **options: store)
    return Bucket("memory", store)


@pytest.fixture(params=["memory_bucket", pytest.param("bucket", marks=pytest.mark.heavy)])
def any_bucket(request):
    return request.getfixturevalue(request.param)
