"""A Docker daemon, in a thread, whose Triton image runs the real embedded server.

As with the real one, a container is the daemon's child, and outlives a client that is killed.
"""

import argparse
import contextlib
import csv
import json
import os
import re
import signal
import socket
import socketserver
import subprocess
import threading
import uuid
from pathlib import Path

from tests.stand_ins import executable, script

IMAGE = "nvidia/tritonserver:26.07-py3"


class Refused(Exception):
    pass


class _RunFlags(argparse.ArgumentParser):
    def __init__(self):
        super().__init__(allow_abbrev=False)
        self.add_argument("--rm", action="store_true")
        self.add_argument("--pull", choices=["always", "missing", "never"])
        for name in ("name", "gpus", "shm-size", "entrypoint", "workdir", "user"):
            self.add_argument(f"--{name}")
        for name in ("mount", "publish", "env"):
            self.add_argument(f"--{name}", action="append", default=[])
        self.add_argument("image")
        self.add_argument("command", nargs=argparse.REMAINDER)

    def error(self, message):
        raise Refused(f"unknown flag: {message}")


class Docker(socketserver.ThreadingUnixStreamServer):
    """`installation` is the image's /opt/tritonserver, with any trtexec in its bin."""

    daemon_threads = True

    def __init__(self, folder, installation, gpus=()):
        name = f"docker-stand-in-{uuid.uuid4().hex}"
        super().__init__("\0" + name, None)
        self.installation, self.gpus = installation, gpus
        self.images = {IMAGE: "sha256:" + "a" * 64, "nvidia/tritonserver:25.02-py3": "sha256:b"}
        self.containers, self.runs = {}, []
        self.bin = executable(folder / "docker", *script("docker_client.py"), name).parent
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()
        for name in list(self.containers):
            self._remove(name)

    def finish_request(self, request, _):
        message, (out, err), *_ = socket.recv_fds(request, 2**16, 2)
        try:
            code = self._command(json.loads(message), out, err)
        except Refused as error:
            os.write(err, f"docker: Error response from daemon: {error}\n".encode())
            code = 125
        finally:
            os.close(out)
            os.close(err)
        with contextlib.suppress(OSError):
            request.send(str(code).encode())

    def _command(self, arguments, out, err):
        match arguments:
            case ["run", *rest]:
                return self._run(_RunFlags().parse_args(rest), out, err)
            case ["image", "ls", "--format", "{{.Repository}}:{{.Tag}}"]:
                answer = "\n".join(["postgres:17", *self.images])
            case ["image", "inspect", "--format", "{{.Id}}", image]:
                answer = self._image(image)
            case ["inspect", "--format", "{{.State.Pid}}", name] if name in self.containers:
                answer = self.containers[name].pid
            case ["rm", "--force", name]:
                answer = self._remove(name)
            case _:
                raise Refused(f"no such command or object: {arguments}")
        os.write(out, f"{answer}\n".encode())
        return 0

    def _image(self, name):
        if name not in self.images and name not in self.images.values():
            raise Refused(f"No such image: {name}")
        return self.images.get(name, name)

    def _remove(self, name):
        if process := self.containers.get(name):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            for region in Path("/dev/shm").glob(f"{name}*"):  # a container has its own
                region.unlink(missing_ok=True)
            self.containers.pop(name, None)
        return name

    def _run(self, run, out, err):
        self.runs.append(run)
        self._image(run.image)
        if not re.fullmatch(r"[a-zA-Z0-9][\w.-]+", run.name) or run.name in self.containers:
            raise Refused(f"the container name {run.name} is invalid, or in use")
        gpu = (run.gpus or "").removeprefix("device=")
        if run.gpus and gpu not in self.gpus:
            raise Refused('could not select device driver "" with capabilities: [[gpu]]')
        mounts = {"/opt/tritonserver": self.installation} | dict(map(self._mount, run.mount))

        def outside(text):
            for target, source in mounts.items():
                text = re.sub(f"(^|=){target}", lambda m, source=source: f"{m[1]}{source}", text)
            return text

        command = [*filter(None, [run.entrypoint]), *map(outside, run.command)]
        if not run.entrypoint:
            os.write(out, b"\n=============================\n== Triton Inference Server ==\n")
        if command[0] == "tritonserver":
            command += self._ports(run)
            command.append(f"--backend-directory={self.installation / 'backends'}")
        environment = {"PATH": f"{self.installation / 'bin'}:/usr/bin:/bin"}
        environment |= dict(entry.split("=", 1) for entry in run.env)
        process = self.containers[run.name] = subprocess.Popen(
            command,
            env=environment | {"CUDA_VISIBLE_DEVICES": gpu},
            cwd=outside(run.workdir or "/"),
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        code = process.wait()
        if run.rm:
            self._remove(run.name)
        return code if code >= 0 else 128 - code

    def _mount(self, text):
        fields = dict(field.partition("=")[::2] for field in next(csv.reader([text])))
        if fields.keys() - {"type", "source", "target", "readonly"}:
            raise Refused(f"invalid argument {text!r} for --mount")
        source = Path(fields["source"])
        if not source.is_absolute() or not source.exists():
            raise Refused(f"bind source path does not exist: {source}")
        return fields["target"], source

    def _ports(self, run):
        """Inside, Triton must listen on all addresses; and only what is published is reached."""
        if any(re.match(r"--(http|grpc)-(address|port)", flag) for flag in run.command):
            raise Refused("the stand-in reaches Triton on its default addresses alone")
        flags = []
        for published in run.publish:
            address, outer, inner = published.split(":")
            try:
                socket.create_server((address, int(outer))).close()
            except OSError:
                raise Refused(
                    f"Bind for {address}:{outer} failed: port is already allocated"
                ) from None
            kind = {"8000": "http", "8001": "grpc"}[inner]
            flags += [f"--{kind}-address={address}", f"--{kind}-port={outer}"]
        return flags
