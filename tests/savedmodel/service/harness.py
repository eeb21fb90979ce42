"""The real server as a subprocess on loopback, and models to give it."""

import asyncio
import contextlib
import http.client
import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np

import formats
import savedmodel
from savedmodel import TensorSpec, Variable
from savedmodel.service.inference.pool import WorkerPool
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import Settings
from savedmodel.service.versions import polling
from savedmodel.service.versions.manager import Manager
from tests.descriptors import open_files

PATIENCE = 60


class Line(savedmodel.Module):
    """Two variables that both hold the version's number, so that an answer shows a mixture."""

    def __init__(self, number, size=4):
        self.slope = Variable(np.full(size, number, np.float32))
        self.offset = Variable(np.full(size, number, np.float32))
        self.calls = Variable(np.int64(0))

    @savedmodel.export(TensorSpec([None], "int32"))
    def serving_default(self, ids):
        return {"y": self.slope[ids] * 1000 + self.offset[ids]}

    @savedmodel.export()
    def count(self):
        self.calls.assign_add(1)
        return {"calls": self.calls + 0}


def until(condition):
    """Another process offers no gate, so this asks until the answer is true, and returns it."""
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def _parent_of(pid):
    """None once the process has ended, even if nobody has collected it."""
    with contextlib.suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return None if state == "Z" else int(parent)


def is_running(pid):
    return _parent_of(pid) is not None


def children(parent):
    return [int(each.name) for each in Path("/proc").glob("[0-9]*") if _parent_of(each.name) == parent]


def with_descriptor_limit(count):
    """A `program` for a `Server`."""
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({count}, {count}))"
    return "-c", f"{limit}; import savedmodel.__main__"


def flip_bit(path, position=-1):
    """In place, so that a scan never finds the file cut short."""
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    with path.open("r+b") as file:
        file.write(data)


def write_version(directory, content):
    if isinstance(content, dict):
        directory.mkdir()
        formats.write(directory / "weights", content)
    elif isinstance(content, Path):
        directory.symlink_to(content)
    else:
        savedmodel.save(content, directory)
    return directory


def publish(root, model, number, content, change=None):
    """Put a version in place in one step. `change` may first alter its directory."""
    (root / model).mkdir(parents=True, exist_ok=True)
    staged = write_version(root / model / f".{number}", content)
    if change:
        change(staged)
    return staged.rename(root / model / str(number))


class Server:
    program = ("-m", "savedmodel")

    def __init__(self, root, *options, socket=None, poll=0.05):
        self.root, self.records = root, []
        self._directory = Path(tempfile.mkdtemp())  # a socket's path must be short
        self.socket = socket or str(self._directory / "socket")
        command = [sys.executable, *self.program, *self.arguments(options, poll)]
        self.process = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        try:
            until(lambda: self.logged("listening") or self.process.poll() is not None)
            assert self.logged("listening"), self.records
        except BaseException:
            self.close()
            raise
        self.url = self.logged("listening")[0]["url"]
        self.port = self.url and int(self.url.rpartition(":")[2])

    def arguments(self, options, poll):
        return ["serve", self.root, "--port", 0, "--socket", self.socket, "--poll", poll, "--json", *options]

    def _read_log(self):
        for line in self.process.stderr:
            self.records.append(json.loads(line) if line.startswith("{") else {"stray": line})

    def logged(self, event, **fields):
        return [each for each in list(self.records) if (fields | {"event": event}).items() <= each.items()]

    def connection(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def request(self, path, body=None, headers=None, method=None):
        data = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(self.connection()) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            response = connection.getresponse()
            response.data = response.read()
            return response

    def json(self, path, body=None, status=200, **options):
        response = self.request(path, body, **options)
        assert response.status == status, response.data
        return json.loads(response.data)

    def states(self, model):
        """Each version's state and error message."""
        entries = json.loads(self.request(f"/v1/models/{model}").data).get("model_version_status", [])
        return {int(each["version"]): (each["state"], each["status"]["error_message"]) for each in entries}

    def wait_for(self, model, number, state="AVAILABLE"):
        until(lambda: self.states(model).get(number, [None])[0] == state)

    def failure(self, model, number):
        return until(lambda: self.states(model).get(number, [None, ""])[1])

    def serve(self, model, number, content):
        directory = publish(self.root, model, number, content)
        self.wait_for(model, number)
        return directory

    def answer(self, model):
        """The version that a `Line` answers from."""
        [y] = self.json(f"/v1/models/{model}:predict", {"instances": [0]})["predictions"]
        assert y % 1001 == 0, f"{y} is a mixture"
        return y // 1001

    def metric(self, name):
        page = self.request("/metrics").data.decode()
        return float(re.search(rf"^savedmodel_{re.escape(name)} (\S+)", page, re.MULTILINE)[1])

    def wait_for_scans(self):
        """Return after more whole scans than it takes for a version to hold still."""
        self.json("/v1/reload?wait", b"")

    def workers(self):
        """The process ids of the call workers, which are the children of the server's launcher."""
        return [worker for launcher in children(self.process.pid) for worker in children(launcher)]

    def gateway(self):
        """The process id of the gRPC gateway, or None."""
        for pid in children(self.process.pid):
            with contextlib.suppress(OSError):
                if b"gateway" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return pid

    def regions(self, model):
        """The versions whose shared memory the server or a worker has open or mapped."""
        text = ""
        for pid in [self.process.pid, *self.workers()]:
            with contextlib.suppress(OSError):
                text += Path(f"/proc/{pid}/maps").read_text() + "".join(open_files(pid))
        return set(map(int, re.findall(rf"memfd:savedmodel:{model}/(\d+)", text)))

    def close(self):
        self.process.kill()
        self.process.wait()
        self._reader.join()
        self.process.stderr.close()
        shutil.rmtree(self._directory)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.close()
        surprises = [each for each in self.records if "stray" in each or "Traceback" in each["message"]]
        if kind:
            print(*self.records[-20:], sep="\n")
        else:
            assert not surprises


@contextlib.asynccontextmanager
async def in_process(root, **options):
    """The service once it is ready, without its servers. It scans only when it is told to."""
    settings, metrics = Settings(root=str(root), poll=math.inf, **options), Metrics()
    manager = Manager(settings, metrics, WorkerPool(settings, metrics))
    poller = polling.Poller(settings, metrics, manager)
    with mock.patch.object(polling, "_MOST_RESCAN_SECONDS", 0.001):
        running = asyncio.create_task(poller.run())
        while not manager.is_ready:
            await manager.changed()
        yield manager, poller, metrics
    poller.follow({})
    while manager.loads:
        await manager.changed()
    running.cancel()
