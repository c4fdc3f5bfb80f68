"""`combs-jax eval`: lm-eval's tasks on a model."""

import argparse
import contextlib
import difflib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from combs_jax.cli.options import add_model_arguments, load_model
from combs_jax.errors import CombsError, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--tasks", nargs="+", required=True, help="names, patterns or YAML files; commas also separate")
    parser.add_argument("--include-path", metavar="FOLDER", help="more task files")
    parser.add_argument("--num-fewshot", type=int, help="examples before each question (default: the task's)")
    parser.add_argument("--limit", type=int, help="run only this many documents of each task")
    parser.add_argument("--apply-chat-template", action="store_true", help="put each prompt into the chat template")
    parser.add_argument("--system-instruction", metavar="TEXT", help="goes before each prompt")
    parser.add_argument("--gen-kwargs", metavar="SETTINGS", help="such as max_gen_toks=512,temperature=0.7")
    parser.add_argument(
        "--max-length", type=int, help="longer contexts lose their start (default: the model's context)"
    )
    parser.add_argument("--batch-size", type=int, help="the most prompts that generate at once")
    parser.add_argument("--confirm-run-unsafe-code", action="store_true", help="allow tasks that run the model's code")
    parser.add_argument("--json", action="store_true", help="print lm-eval's full results as JSON")
    parser.add_argument("--log-samples", action="store_true", help="as --json, with each prompt and response")


def _load_tasks(args: argparse.Namespace) -> tuple[Any, list[Any]]:
    """lm-eval's task manager and the chosen tasks, with their data."""
    from lm_eval.tasks import TaskManager

    if args.include_path and not Path(args.include_path).is_dir():
        raise CombsError(f"--include-path needs a folder of task files, and {args.include_path} is none")
    patterns = [name.strip() for names in args.tasks for name in names.split(",") if name.strip()]
    files = [pattern for pattern in patterns if pattern.endswith((".yaml", ".yml")) and Path(pattern).is_file()]
    manager = TaskManager(include_path=args.include_path, include_defaults=False)
    if not set(patterns) <= set(manager.all_subtasks):  # listing lm-eval's own tasks takes seconds
        manager = TaskManager(include_path=args.include_path)
    names: list[str] = []
    for pattern in patterns:
        if not (found := [pattern] if pattern in files else manager.match_tasks([pattern])):
            near = difflib.get_close_matches(pattern, manager.all_tasks)
            hint = f"did you mean {' or '.join(near)}?" if near else "`lm-eval ls tasks` lists them"
            raise CombsError(f"there is no task or task file {pattern!r}; {hint}")
        names += found
    try:
        loaded = manager.load(list(dict.fromkeys(names)))
    except Exception as error:  # a task is a program, and can fail in any way
        raise CombsError(f"lm-eval could not load {', '.join(patterns)}: {type(error).__name__}: {error}") from error
    unsafe = [name for name, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]
    if unsafe and not args.confirm_run_unsafe_code:
        raise CombsError(f"{unsafe[0]} runs code that the model writes; --confirm-run-unsafe-code allows that")
    nested = {child for children in loaded["group_map"].values() for child in children}
    return manager, [item for name, item in (loaded["groups"] | loaded["tasks"]).items() if name not in nested]


def _evaluate(args: argparse.Namespace) -> dict[str, Any]:
    import lm_eval

    from combs_jax.evaluation.harness import CombsLM

    manager, tasks = _load_tasks(args)  # first: it fails sooner
    model = CombsLM(*load_model(args), max_length=args.max_length, batch_size=args.batch_size)
    return lm_eval.simple_evaluate(
        model=model,
        model_args={"pretrained": args.model, "revision": args.revision},
        tasks=tasks,
        task_manager=manager,
        num_fewshot=args.num_fewshot,
        limit=args.limit,
        apply_chat_template=args.apply_chat_template,
        system_instruction=args.system_instruction,
        gen_kwargs=args.gen_kwargs,
        confirm_run_unsafe_code=args.confirm_run_unsafe_code,
        log_samples=args.log_samples,
        torch_random_seed=None,  # or lm-eval imports torch, where that is installed
    )


def run(args: argparse.Namespace) -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise CombsError("this command needs lm-eval: pip install 'combs-jax[eval]'")
    from lm_eval.utils import handle_non_serializable, make_table

    for name, least in (("limit", 1), ("num_fewshot", 0), ("batch_size", 1)):
        if getattr(args, name) is not None:
            whole_number(f"--{name.replace('_', '-')}", getattr(args, name), least)
    with contextlib.redirect_stdout(sys.stderr):  # lm-eval and its tasks print as they go
        results = _evaluate(args)
    if args.json or args.log_samples:
        print(json.dumps(results, default=handle_non_serializable))
        return
    print(make_table(results))
    if results.get("groups"):
        print(make_table(results, "groups"))
    config = results["config"]
    print(f"requests truncated to {config['max_length']:,} tokens: {config['truncated_requests']:,}")
