"""The entry point: picks a command, keeps the compile cache, and turns failures into a line and an exit code."""

import _thread
import argparse
import importlib
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from combs_jax import __version__
from combs_jax.errors import CombsError

# Each is a module of this package with `add_arguments(parser)` and `run(args)`, imported only when it is chosen.
COMMANDS = {
    "generate": "continue or answer a prompt, or a file of prompts",
    "chat": "talk to a model",
    "info": "show a model's spec, parameter count and memory needs",
    "bench": "time a checkpoint, or a config file with random weights",
    "convert": "write a checkpoint in another format",
    "perplexity": "measure perplexity on a text file",
    "score": "score continuations from a JSON Lines file",
    "eval": "run lm-eval tasks",
}


def _keep_compile_cache() -> None:
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "combs_jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _on_unraisable(failure: Any) -> None:
    """Python drops a Ctrl-C that lands in JAX's garbage collection callback. So it is sent again, a moment later."""
    if failure.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(failure)


def _run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="combs-jax", description="Run Llama-like language models with JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:
            module = importlib.import_module(f"combs_jax.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    _keep_compile_cache()
    try:
        args.run(args)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0]
        raise CombsError(
            f"out of memory ({cause}). Try a smaller batch, a shorter input or a quantized file"
        ) from error
    sys.stdout.flush()


def main(argv: Sequence[str] | None = None) -> int:
    earlier, sys.unraisablehook = sys.unraisablehook, _on_unraisable
    try:
        _run(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails again
        return 141
    except (CombsError, OSError) as error:
        print(f"combs-jax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    finally:
        sys.unraisablehook = earlier
    return 0
