"""Run a command of Tessera's on two local Ray nodes, and kill the first worker that starts to encode.

Ray listens on every interface and probes cloud metadata, so this runs only where there is nothing but loopback.
Arguments: the GPUs that each node claims, then the command.
"""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # this file runs as a script

from support.isolated import ISOLATED, TRACED

if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(f"Run this under: {' '.join(ISOLATED)}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:  # sockets need short paths
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {
            "HOME": scratch,
            "RAY_TMPDIR": scratch,
            "RAY_worker_niceness": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        from ray.cluster_utils import Cluster

        cluster, node = Cluster(), {"num_cpus": 1, "num_gpus": int(sys.argv[1]), "object_store_memory": 2**27}
        cluster.add_node(include_dashboard=False, **node)
        cluster.add_node(**node)
        traced = [*TRACED, Path(os.environ["TESSERA_HOME"], "trace")]
        command = subprocess.Popen([*traced, sys.executable, "-m", "tessera", *sys.argv[2:], "--ray", cluster.address])
        while command.poll() is None:
            logs = "".join(path.read_text() for path in Path(os.environ["TESSERA_HOME"]).glob("logs/*.log"))
            if worker := re.search(r"process (\d+)", logs):
                os.kill(int(worker[1]), signal.SIGKILL)
                break
            time.sleep(0.005)
        status = command.wait()
        cluster.shutdown()
    sys.exit(status)
