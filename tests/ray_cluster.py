"""`python -m tests.ray_cluster FOLDER STORE` tunes FOLDER/s.yaml on a Ray cluster of two nodes, and
kills one worker midway. Ray calls outside addresses by default, so this refuses to run but in a
network namespace that has only loopback."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import sqlalchemy as sa

from autotune.store.store import Store
from autotune.store.tables import workers
from tests.servers import eventually

SIOCSIFFLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49


def main(folder, url, scratch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING))
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(scratch),
        RAY_TMPDIR=str(scratch),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for node in "ab":
            os.environ["AUTOTUNE_LOCKS"] = str(scratch / node)  # each stands for a machine
            cluster.add_node(num_cpus=1, object_store_memory=80 * 2**20, include_dashboard=False)
        command = [sys.executable, "-m", "autotune", "run", "s.yaml", "--json", "--store", url]
        with (
            Store(url, create=True) as store,
            subprocess.Popen([*command, "--ray", cluster.address], cwd=folder) as driver,
        ):
            busy = sa.select(workers.c.pid, workers.c.trial).where(workers.c.trial > 0)
            pid, trial = eventually(
                lambda: (
                    driver.poll() is not None
                    or store.database.transact(lambda c: c.execute(busy).first())
                )
            )
            worker = psutil.Process(pid)
            assert psutil.Process() in worker.parents()
            worker.parent().kill()  # Ray's process, as when its node is lost
            (folder / "killed").write_text(f"{trial} {pid}")
        return driver.returncode
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        sys.exit(main(Path(sys.argv[1]), sys.argv[2], Path(scratch)))
