"""A MONAI Label server of our own, on this machine only."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from slipwarp.weights import config_folders

_HOST = "127.0.0.1"


@dataclass(frozen=True)
class LabelServer:
    pid: int
    port: int

    def register(self, fixed: str, moving: str, model: str, preset: str) -> bytes:
        """The field, for two scans of the datastore."""
        bundle = json.loads((config_folders()[model] / "metadata.json").read_bytes())["name"]
        form = urlencode({"params": json.dumps({"moving": moving, "preset": preset, "result": "field"})})
        connection = HTTPConnection(_HOST, self.port)
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        connection.request("POST", f"/infer/{bundle}?image={fixed}&output=image", form, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        return response.read()


@contextmanager
def serving(environment: Path, studies: Path, log: Path) -> Iterator[LabelServer]:
    """`environment` is what scripts/make_label_env.py made."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [str(environment.absolute() / "start"), str(studies), "--port", str(port)]
    with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream, cwd=studies) as server:
        try:
            while not _listens(port):
                if server.poll() is not None:
                    raise RuntimeError(f"MONAI Label did not start: {log.read_text()[-300:]}")
                time.sleep(0.2)
            yield LabelServer(server.pid, port)
        finally:
            server.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
