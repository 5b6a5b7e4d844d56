"""Cleanup that runs even if this process is killed."""

import subprocess


def start_watchdog(script: str, *arguments: object) -> subprocess.Popen[bytes]:
    """Start a shell that runs `script` when this process exits, for any reason.

    Args:
        script: A POSIX shell script.
        arguments: The script's positional parameters, starting at $0.

    Returns:
        The shell's process. Keep a reference to it: the shell blocks on its stdin pipe, and runs `script` as soon as
        that is closed. Leaving a `with` block on the result also closes the pipe.
    """
    command = ["sh", "-c", f"read -r _; exec 2>/dev/null; {script}", *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
