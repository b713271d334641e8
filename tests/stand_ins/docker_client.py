"""The `docker` command of the daemon in docker.py: `docker_client.py SOCKET ARGUMENTS...`."""

import json
import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect("\0" + sys.argv[1])
        socket.send_fds(daemon, [json.dumps(sys.argv[2:]).encode()], [1, 2])
        sys.exit(int(daemon.recv(8)))
