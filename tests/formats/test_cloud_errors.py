"""What is sent to a bucket, and what its refusals become. The server here gives only canned answers."""

import base64
import importlib.util
import json
import subprocess
import sys
import traceback

import numpy as np
import pytest

import formats
from formats import storage
from tests.minio import ACCESS_KEY, SECRET_KEY, point_at
from tests.proxy import Proxy

URL = "s3://models/m.safetensors"


@pytest.fixture
def server(monkeypatch):
    with Proxy() as proxy:
        point_at(proxy.endpoint, monkeypatch)
        monkeypatch.setenv("SAVEDMODEL_RETRY_SECONDS", "0.15")
        proxy.rule = lambda request: 403
        yield proxy


def whole_report(caught):
    assert caught.value.__context__ is None
    return "".join(traceback.format_exception(caught.value))


def test_a_denial_is_not_retried_and_repeats_nothing_of_the_answer(server):
    body = f"<Error><Code>SignatureDoesNotMatch</Code><AWSAccessKeyId>{ACCESS_KEY}</AWSAccessKeyId></Error>"
    server.rule = lambda request: (403, body.encode())
    with pytest.raises(
        formats.StorageError, match="403, SignatureDoesNotMatch.*may also be missing"
    ) as caught:
        formats.open(URL)
    assert caught.value.path == URL
    assert ACCESS_KEY not in whole_report(caught)
    assert sorted(each.target for each in server.requests) == [
        "/models/SHA256SUMS",
        URL[4:],
        f"{URL[4:]}.index",
    ]


@pytest.mark.parametrize(
    ("fault", "words", "is_retried"),
    [
        (404, "no such object", False),
        ((404, b"<Code>NoSuchBucket</Code>"), "the bucket does not exist", False),
        (401, "access is denied", False),
        (301, "another region", False),
        ((400, b"<Region>eu-west-1</Region>"), "Set AWS_REGION=eu-west-1", True),
        ((400, b"<Code>ExpiredToken</Code>"), "credentials have expired", False),
        ((403, b"<Code>InvalidObjectState</Code>"), "archive tier", False),
        ((403, b"<Code>RequestTimeTooSkewed</Code>"), "clock", False),
        (409, "cannot open it: status 409", False),
        ((200, b"<html>"), "not the range that was asked for", False),
        (503, r"status 503, after \d+ attempts", True),
        ("reset", r"connection was reset, after \d+ attempts", True),
    ],
)
def test_only_passing_faults_are_retried(server, fault, words, is_retried):
    server.rule = lambda request: fault
    with pytest.raises(formats.CheckpointError, match=f"{URL}: .*{words}"):
        storage.open_file(URL)
    assert (sum(each.target == URL[4:] for each in server.requests) > 1) == is_retried


@pytest.mark.parametrize("refusal", [301, (400, b"<Region>eu-west-1</Region>")])
def test_a_bucket_is_followed_to_its_region(server, refusal):
    in_its_region = accepting_writes()

    def rule(request):
        if "Authorization" not in request.headers:
            return 403, b"", {"x-amz-bucket-region": "eu-west-1"}
        return in_its_region(request) if "/eu-west-1/" in request.headers["Authorization"] else refusal

    server.rule = rule
    formats.write(URL, {"w": np.zeros(1)})
    assert len(uploads(server)) == 1
    assert server.faults.count(refusal) == 1


def accepting_writes(*faults):
    """A store that is empty, and gives these answers to the first uploads."""
    waiting = list(faults)

    def rule(request):
        if request.method == "PUT":
            return waiting.pop(0) if waiting and is_upload(request) else (200, b"", {"ETag": '"1"'})
        return (200, b"<ListBucketResult/>") if "list-type" in request.target else 404

    return rule


def is_upload(request):
    return request.method == "PUT" and not request.target.endswith(".saving")


def uploads(server):
    return list(filter(is_upload, server.requests))


@pytest.mark.parametrize(("status", "code"), [(400, b"RequestTimeout"), (409, b"ConditionalRequestConflict")])
def test_an_upload_that_stalls_or_races_is_sent_again(server, monkeypatch, status, code):
    monkeypatch.setenv("SAVEDMODEL_RETRY_SECONDS", "60")
    server.rule = accepting_writes((status, b"<Code>%s</Code>" % code))
    formats.write(URL, {"w": np.zeros(1)})
    assert [each.headers["If-None-Match"] for each in uploads(server)] == ["*", "*"]


def test_a_store_without_conditional_writes(server, monkeypatch):
    server.rule = accepting_writes(*[501] * 30)
    with pytest.raises(formats.StorageError, match="set AWS_CONDITIONAL_PUT=disabled"):
        formats.write(URL, {"w": np.zeros(1)})
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    server.rule = accepting_writes()
    formats.write(URL, {"w": np.zeros(1)})
    assert "If-None-Match" not in uploads(server)[-1].headers


def test_a_key_that_spoils_a_listing_is_named(server):
    entry = b"<Key>run//log</Key><Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
    server.rule = lambda request: (
        200,
        b"<ListBucketResult><Contents>%s</Contents></ListBucketResult>" % entry,
    )
    with pytest.raises(formats.StorageError, match="the key 'run//log' is no valid path"):
        storage.list_directory("s3://models/run")
    listing = server.rule
    server.rule = lambda request: 404 if request.method == "HEAD" else listing(request)
    assert storage.stat("s3://models/run").is_directory


@pytest.mark.parametrize(
    ("scheme", "settings", "words"),
    [
        ("s3", {"AWS_SECRET_ACCESS_KEY": ""}, "without AWS_SECRET_ACCESS_KEY"),
        ("s3", {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "starts with https://"),
        ("s3", {"AWS_SESSION_TOKEN": "token\n"}, "line break"),
        ("az", {"AZURE_STORAGE_ACCOUNT_KEY": "eA=="}, "Set AZURE_STORAGE_ACCOUNT_NAME"),
        ("az", {"AZURE_STORAGE_ACCOUNT_KEY": "!", "AZURE_STORAGE_ACCOUNT_NAME": "a"}, "not base64"),
    ],
)
def test_a_wrong_setting_is_not_blamed_on_the_network(server, monkeypatch, scheme, settings, words):
    for name, value in {"AZURE_STORAGE_ENDPOINT": server.endpoint, **settings}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(formats.StorageError, match=words) as caught:
        storage.open_file(f"{scheme}://models/m")
    assert "network" not in str(caught.value)


def test_an_empty_variable_counts_as_unset(server, monkeypatch):
    for name, value in {"REGION": "", "SESSION_TOKEN": "", "DEFAULT_REGION": "eu-north-1"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with pytest.raises(formats.StorageError, match="status 403"):
        storage.open_file(URL)
    [request] = server.requests
    assert "/eu-north-1/" in request.headers["Authorization"]
    assert "x-amz-security-token" not in request.headers


@pytest.mark.heavy
def test_keys_in_the_environment_go_with_the_profile_s_region(server, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[default]\nregion = eu-west-2\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_REGION")
    with pytest.raises(formats.StorageError, match="status 403"):
        storage.open_file(URL)
    signature = server.requests[0].headers["Authorization"]
    assert f"Credential={ACCESS_KEY}/" in signature and "/eu-west-2/" in signature


@pytest.mark.heavy
def test_google_takes_a_federated_identity(server, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("from-another-cloud")
    # An audience with no project in it leaves google-auth nothing to look up.
    account = {"type": "external_account", "audience": "tests", "subject_token_type": "jwt"}
    account |= {
        "token_url": f"{server.endpoint}/token",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_BASE_URL", server.endpoint)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    with pytest.raises(formats.StorageError, match="no credentials could be had"):
        storage.open_file("gs://models/m")
    granted = json.dumps({"access_token": "granted", "expires_in": 3600}).encode()
    server.rule = lambda request: (200, granted) if request.target == "/token" else 403
    with pytest.raises(formats.StorageError, match="status 403"):
        storage.open_file("gs://models/m")
    assert server.requests[-1].headers["Authorization"] == "Bearer granted"


def test_a_denied_listing_is_not_an_empty_directory(server):
    with pytest.raises(formats.StorageError, match="cannot list it: access is denied"):
        storage.list_directory("s3://models/run")


@pytest.mark.parametrize(
    "url",
    [
        f"s3://id:{SECRET_KEY}@models/m",
        f"s3://id:a/{SECRET_KEY}@models/m",
        f"az://models/m?sv=1&sig={SECRET_KEY}",
        f"https://127.0.0.1/m?X-Amz-Signature={SECRET_KEY}",
    ],
)
def test_a_url_with_a_secret_is_refused_unrepeated(server, url):
    for use in (formats.open, lambda path: formats.write(path, {"w": object()})):
        with pytest.raises(formats.UnsupportedError) as caught:
            use(url)
        assert SECRET_KEY not in whole_report(caught)
    assert not server.requests


@pytest.mark.parametrize("url", ["s3://", "s3:///m", "s3://models/../m", "s3://models/a\nb"])
def test_a_malformed_url_is_refused(server, url):
    with pytest.raises(formats.UnsupportedError):
        formats.open(url)


def test_google_and_azure_take_their_usual_variables(server, monkeypatch):
    monkeypatch.setenv("GOOGLE_BASE_URL", server.endpoint)
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", SECRET_KEY)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", server.endpoint)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(SECRET_KEY.encode()).decode())
    for scheme, authorization in [("gs", f"Bearer {SECRET_KEY}"), ("az", "SharedKey account:")]:
        with pytest.raises(formats.StorageError, match=f"{scheme}://models/m: .*status 403"):
            storage.open_file(f"{scheme}://models/m")
        assert server.requests[-1].target == "/models/m"
        assert server.requests[-1].headers["Authorization"].startswith(authorization)


@pytest.mark.heavy
def test_a_profile_gives_credentials_region_and_endpoint(server, monkeypatch, tmp_path):
    (tmp_path / "config").write_text(
        "[profile serving]\naws_access_key_id = profile-key\naws_secret_access_key = profile-secret\n"
        f"region = eu-west-2\nendpoint_url = {server.endpoint}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "serving")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    with pytest.raises(formats.StorageError, match="status 403"):
        storage.open_file(URL)
    [request] = server.requests
    assert "Credential=profile-key/" in request.headers["Authorization"]
    assert "/eu-west-2/" in request.headers["Authorization"]


def test_a_missing_extra_says_how_to_install_it(server, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(formats.UnsupportedError, match=r'pip install "\.\[cloud\]"'):
        formats.open(URL)


def test_a_temporary_directory_that_fails_is_named(server, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    server.rule = accepting_writes()
    with pytest.raises(formats.StorageError, match="TMPDIR"):
        formats.write(URL, {"w": np.zeros(1)}, format="hdf5")


def test_a_forked_child_gets_an_error_and_not_a_hang(server):
    program = f"""
import os, sys, formats, restore
assert "obstore" not in sys.modules
def attempt():
    try:
        formats.open({URL!r})
    except formats.StorageError as error:
        print(error, flush=True)
for _ in range(2):
    if not os.fork():
        attempt()
        sys.exit()
    assert os.wait()[1] == 0
    attempt()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert ["forked child" in line for line in done.stdout.splitlines()] == [False, False, True, False]
    assert done.stdout.count("status 403") == 3
