"""Azure's blob storage for tests: Microsoft's emulator, on loopback and without telemetry."""

import base64
import contextlib
import email.utils
import hmac
import http.client
import os
import re
import shutil
import subprocess
from pathlib import Path

ACCOUNT, KEY = "tests", base64.b64encode(b"test-account-key").decode()
_INSTALLED = Path(__file__).parents[1] / ".cache/azurite/node_modules/.bin"


class Azurite:
    def __init__(self, port):
        self.port, self.endpoint = port, f"http://127.0.0.1:{port}/{ACCOUNT}"

    def put(self, path, name, value, **headers):
        """A PUT with one query parameter and no body, signed with the account's key."""
        headers = {f"x-ms-{field.replace('_', '-')}": text for field, text in headers.items()}
        headers |= {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-12-02"}
        fields = "".join(f"{field}:{text}\n" for field, text in sorted(headers.items()))
        signed = "PUT" + "\n" * 12 + f"{fields}/{ACCOUNT}/{ACCOUNT}/{path}\n{name}:{value}"
        signature = base64.b64encode(hmac.digest(base64.b64decode(KEY), signed.encode(), "sha256")).decode()
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("PUT", f"/{ACCOUNT}/{path}?{name}={value}", headers=headers)
            answer = connection.getresponse()
            assert answer.status < 300, answer.read()


@contextlib.contextmanager
def running_azurite(directory):
    binary = shutil.which("azurite-blob") or shutil.which("azurite-blob", path=_INSTALLED)
    if binary is None:
        raise FileNotFoundError("Azurite is missing. Run scripts/install-azurite.")
    options = "--blobHost 127.0.0.1 --blobPort 0 --disableTelemetry --inMemoryPersistence --silent"
    settings = {"PATH": os.environ["PATH"], "HOME": str(directory), "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with subprocess.Popen(
        [binary, *options.split()], cwd=directory, env=settings, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            ports = (re.search(r"listens on http://127\.0\.0\.1:(\d+)", line) for line in server.stdout)
            yield Azurite(int(next(filter(None, ports))[1]))
        finally:
            server.kill()
