"""Writes how to start an LLM's server, as a shell script and as a Compose file. Several replicas
get an nginx in front, which gives each a request in turn."""

import shlex
from collections.abc import Mapping
from typing import Any

import yaml

from autotune.serving.process import NO_TELEMETRY
from autotune.study.recipe import OF_A_START
from autotune.variants.launch import Launch, filled

PORT = 8000
NGINX = """\
daemon off;
pid {folder}/nginx.pid;
error_log stderr;
events {{ worker_connections 8192; }}
http {{
  access_log off;
  client_max_body_size 0;
{temporary}  upstream replicas {{ {servers} }}
  server {{
    listen {host}:{port};
    location / {{
      proxy_pass http://replicas;
      proxy_http_version 1.1;
      proxy_buffering off;
      proxy_read_timeout 1h;
    }}
  }}
}}
"""


def _nginx(folder: str, host: str, port: str, replicas: list[str]) -> str:
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"  {kind}_temp_path {folder}/{kind};\n" for kind in kinds)
    servers = " ".join(f"server 127.0.0.1:{each};" for each in replicas)
    return NGINX.format(folder=folder, host=host, port=port, temporary=temporary, servers=servers)


def launchers(launch: Launch) -> dict[str, str]:
    files = {"serve.sh": _script(launch), "compose.yaml": _compose(launch)}
    if launch.replicas > 1:
        ports = [str(PORT + 1 + number) for number in range(launch.replicas)]
        files["nginx.conf"] = _nginx("/tmp", "127.0.0.1", str(PORT), ports)
    return files


def _word(template: str) -> str:
    """Quote a word for the shell, and turn its placeholders into the script's variables."""
    variables = {name: name for name in OF_A_START} | {"gpu_numbers": "gpus"}
    parts = filled(template, {name: f"\0{own}\0" for name, own in variables.items()}).split("\0")
    quoted = (
        f'"${part}"' if index % 2 else part and shlex.quote(part)
        for index, part in enumerate(parts)
    )
    return "".join(quoted) or "''"


def _script(launch: Launch) -> str:
    environment = NO_TELEMETRY | launch.environment
    variables = "".join(f"{name}={_word(text)} " for name, text in environment.items())
    starts = "".join(
        f'    CUDA_VISIBLE_DEVICES="$gpus" {variables}\\\n        '
        f"{' '.join(map(_word, command))} &\n"
        for command in launch.commands
    )
    stop = f"; for id in $ids; do {' '.join(map(_word, launch.stop))}; done" if launch.stop else ""
    every_gpu = ",".join(map(str, range(launch.replicas * launch.gpus)))
    lines = [
        "#!/usr/bin/env bash",
        f"# Serves the config that autotune measured, at HOST (127.0.0.1) and PORT ({PORT}).",
        "set -eu",
        'folder="$(cd "$(dirname "$0")" && pwd)"',
        'work="$(mktemp -d)" ids=',
        f'IFS=, read -ra devices <<< "${{CUDA_VISIBLE_DEVICES:-{every_gpu}}}"',
        f'finish() {{ set +e; kill $(jobs -p) 2>/dev/null{stop}; wait; rm -rf "$work"; }}',
        "trap finish EXIT",
        "",
        "replica() {",
        '    host="$2" port="$3" id="autotune_$$_$1" scratch="$(mktemp -d -p "$work")"',
        '    ids="$ids $id" gpus="$(IFS=,; echo '
        f'"${{devices[*]:$1 * {launch.gpus}:{launch.gpus}}}")"',
        f"{starts}}}",
        "",
    ]
    front, port = '"${HOST:-127.0.0.1}"', f"${{PORT:-{PORT}}}"
    if launch.replicas == 1:
        lines.append(f'replica 0 {front} "{port}"')
    else:
        ports = [f"$(({port} + {number + 1}))" for number in range(launch.replicas)]
        lines += (f'replica {number} 127.0.0.1 "{own}"' for number, own in enumerate(ports))
        config = _nginx("$work", front.strip('"'), port, ports)
        lines += [
            f'cat > "$work/nginx.conf" <<END\n{config}END',
            'nginx -e stderr -c "$work/nginx.conf" -g "user $(id -un) $(id -gn);" &',
        ]
    return "\n".join([*lines, "wait -n", ""])


def _compose(launch: Launch) -> str:
    services: dict[str, Any] = {}
    for number in range(launch.replicas):
        gpus = [str(gpu) for gpu in range(number * launch.gpus, (number + 1) * launch.gpus)]
        port = PORT + number + 1 if launch.replicas > 1 else PORT
        values = {"folder": "/model", "scratch": "/scratch", "host": "127.0.0.1", "port": port}
        values |= {"gpus": ",".join(gpus), "id": f"replica{number}"}
        values["gpu_numbers"] = ",".join(map(str, range(launch.gpus)))  # as its container has them
        for part, command in enumerate(launch.commands):
            service = _service(launch, [_literal(word, values) for word in command], values)
            service["volumes"] = [".:/model:ro", f"scratch{number}:/scratch"]
            if weights := launch.weights and _literal(launch.weights, {}):
                mount = {"type": "bind", "source": weights, "target": weights, "read_only": True}
                service["volumes"].append(mount)
            if gpus:
                device = {"driver": "nvidia", "device_ids": gpus, "capabilities": ["gpu"]}
                service["deploy"] = {"resources": {"reservations": {"devices": [device]}}}
            suffix = f"-{part}" if len(launch.commands) > 1 else ""
            services[f"replica{number}{suffix}"] = service
    if launch.replicas > 1:
        services["balancer"] = {
            "image": "nginx",
            "network_mode": "host",
            "command": ["nginx", "-c", "/model/nginx.conf"],
            "volumes": [".:/model:ro"],
        }
    volumes: dict[str, Any] = {f"scratch{number}": {} for number in range(launch.replicas)}
    head = f"# Serves at 127.0.0.1:{PORT}. IMAGE must have the server's version that was measured."
    return f"{head}\n" + yaml.safe_dump({"services": services, "volumes": volumes}, sort_keys=False)


def _literal(template: str, values: Mapping[str, object]) -> str:
    """Fill a template's placeholders, and escape each $ so that Compose leaves it alone."""
    return filled(template, values).replace("$", "$$")


def _service(launch: Launch, command: list[str], values: Mapping[str, object]) -> dict[str, Any]:
    variables = NO_TELEMETRY | launch.environment
    environment = {name: _literal(text, values) for name, text in variables.items()}
    if command[:2] != ["docker", "run"]:
        if_unset = f"-{launch.image}" if launch.image else "?name the server's image"
        return {
            "image": f"${{IMAGE:{if_unset}}}",
            "entrypoint": command,
            "environment": environment | {"HF_TOKEN": None},
            "network_mode": "host",
            "ipc": "host",
        }
    # The command is `docker run`, whose options come before the image, each as --NAME=VALUE.
    at = next(index for index, word in enumerate(command) if index > 1 and not word.startswith("-"))
    options = [word.partition("=")[::2] for word in command[2:at]]
    inherited = {name: environment.get(name) for option, name in options if option == "--env"}
    ports = [value for option, value in options if option == "--publish"]
    service = {"image": command[at], "environment": inherited, "ports": ports, "ipc": "host"}
    return service | ({"command": command[at + 1 :]} if command[at + 1 :] else {})
