"""The entry point: parse the arguments, execute the command, print its result, and map it to an exit status."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from tessera.cli.commands import COMMANDS, CommandOutput, build_command
from tessera.cli.ledger_commands import GROUP_SUMMARIES, GROUPS
from tessera.errors import InputError, TesseraError
from tessera.flows.formatting.text import escape_control_characters, format_json

JSON_FLAG = "--json"
VERDICT_EXIT_STATUSES = {"pass": 0, "fail": 1, "inconclusive": 3}
EPILOGUE = (
    "With --json, a command prints its result as JSON.\n"
    "Exit status: 0 done or passed, 1 failed or refused, 2 bad input, 3 inconclusive, 4 the machine failed."
)


def build_app(command_name: str | None) -> App:
    """Build the parser. Only `command_name` gets its arguments, because generating them imports the command."""
    app = App(
        name="tessera",
        help="Compress an LLM's weights to trellis codes, and prove the result.",
        help_epilogue=EPILOGUE,
        help_format="plaintext",
        version=partial(version, "tessera-platform"),
        default_parameter=Parameter(negative=(), show_default=False, json_list=False, allow_repeating=True),
    )
    for index, (name, command) in enumerate(COMMANDS.items()):
        function = build_command(name) if name == command_name else None
        app.command(App(name, command.summary, default_command=function, version_flags=(), sort_key=index))
    for group_name, functions in GROUPS.items():
        group = App(group_name, GROUP_SUMMARIES[group_name], version_flags=())
        for name, function in functions.items() if group_name == command_name else ():
            group.command(function, name=name)
        app.command(group)
    return app


def _split_vllm_arguments(arguments: Sequence[str]) -> tuple[Sequence[str], list[str]]:
    """Everything after the alias of `serve` is for vLLM, even --help. It is returned with a leading `--`."""
    positional_indices = [index for index, argument in enumerate(arguments) if not argument.startswith("-")]
    if len(positional_indices) < 2 or arguments[positional_indices[0]] != "serve" or "--" in arguments:
        return arguments, []
    end = positional_indices[1] + 1
    return arguments[:end], ["--", *arguments[end:]]


def parse_arguments(arguments: Sequence[str]) -> Callable[[], CommandOutput | None]:
    """Return a function that executes the command in `arguments`, or that prints the help or the version.

    Raises:
        InputError: The command or an argument is unknown or missing.
    """
    own_arguments, vllm_arguments = _split_vllm_arguments(arguments)
    arguments = [argument for argument in own_arguments if argument != JSON_FLAG] + vllm_arguments
    command_name = next(iter(arguments), None)
    path = arguments[:1] if command_name in COMMANDS or command_name in GROUPS else []
    help_hint = f"See `{' '.join(['tessera', *path])} --help`."
    if arguments == path and command_name not in COMMANDS:
        raise InputError(f"A command is required. {help_hint}")
    try:
        function, bound, _ = build_app(command_name).parse_args(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        raise InputError(f"{escape_control_characters(' '.join(str(error).split()))} {help_hint}") from error
    return partial(function, *bound.args, **bound.kwargs)


def _get_exit_status(result: object) -> int:
    if not isinstance(result, dict):
        return 0
    return VERDICT_EXIT_STATUSES[result.get("verdict", "pass" if result.get("ok", True) else "fail")]


def _execute(arguments: Sequence[str]) -> int:
    if (output := parse_arguments(arguments)()) is None:
        return 0
    result = output.result
    if isinstance(result, bytes):
        sys.stdout.buffer.write(result)
    elif result is not None and (
        text := format_json(result) if JSON_FLAG in arguments else output.format_result(result)
    ):
        print(text)
    sys.stdout.flush()
    return _get_exit_status(result)


def _silence_descriptor(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _skip_teardown() -> None:
    gc.freeze()  # or Python spends over a second collecting the libraries' objects at exit
    _silence_descriptor(2)  # Triton's bindings would report the frozen objects as leaks


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default those of the process, and return its exit status."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # torch then creates the missing CUDA context
    atexit.register(_skip_teardown)
    try:
        return _execute(sys.argv[1:] if arguments is None else arguments)
    except TesseraError as error:
        print(f"tessera: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("tessera: interrupted. Run the same command again to resume.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _silence_descriptor(sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:  # a full disk, no memory or a driver error must not look like a failed gate
        if os.environ.get("TESSERA_TRACEBACK"):
            raise
        print(f"tessera: {type(error).__name__}: {error} (TESSERA_TRACEBACK=1 shows where.)", file=sys.stderr)
        return TesseraError.exit_status
