"""Namespaces in which a command has only loopback, and mounts and processes of its own."""

import re
import shutil
import subprocess

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Followed by the output file and the command. strace also traces native code and child processes.
TRACED = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=bind,connect,sendto,sendmsg,sendmmsg", "--output"]


def get_isolation_prefix():
    """Return the arguments that precede an isolated command. Skip the test if namespaces are unavailable."""
    check = [*ISOLATED, "ip", "-oneline", "link"]
    tools = all(map(shutil.which, ["unshare", "ip", "strace"]))
    if not tools or subprocess.run(check, capture_output=True).stdout.count(b"\n") != 1:
        pytest.skip("needs unshare, ip and strace, and the right to make a network namespace")
    return ISOLATED


def list_contacted_hosts(trace):
    """Return each address in the strace output `trace`, and `a name server` if one was queried."""
    calls = trace.read_text()
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]*)"', calls)
    hosts = {"loopback" if address in ("127.0.0.1", "::ffff:127.0.0.1", "::1") else address for address in addresses}
    return hosts | ({"a name server"} if re.search(r"htons\(53\)|io\.systemd\.Resolve", calls) else set())
