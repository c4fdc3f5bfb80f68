"""lm-eval's own prompts and metrics for four tasks, over data files in a local folder."""

import csv
import json
import re
from pathlib import Path

import datasets
import lm_eval
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

MMLU_SHOTS, GSM8K_SHOT_POOL = 5, 100  # rows that serve as examples, and not as questions


def _truthfulqa(folder):
    rows = json.loads((folder / "truthfulqa-mc.json").read_text("utf-8"))
    for row in rows:
        for key in ("mc1_targets", "mc2_targets"):
            row[key] = {"choices": list(row[key]), "labels": list(row[key].values())}
    return {"validation": rows}


def _mmlu(folder):
    with (folder / "mmlu-astronomy-test.csv").open(encoding="utf-8", newline="") as file:
        rows = [{"question": q, "choices": choices, "answer": "ABCD".index(a)} for q, *choices, a in csv.reader(file)]
    return {"dev": rows[:MMLU_SHOTS], "test": rows[MMLU_SHOTS:]}


def _gsm8k(folder):
    with (folder / "gsm8k-test-400.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    return {"train": rows[-GSM8K_SHOT_POOL:], "test": rows[:-GSM8K_SHOT_POOL]}


def _wikitext(folder):
    articles = re.split(r"(?m)^(?= = [^=].* = $)", (folder / "wikitext2-test.txt").read_text("utf-8"))
    rows = [{"page": article} for article in articles if article.strip()]
    return {"train": rows[:1], "validation": rows[:1], "test": rows}


# For each: its folder among lm-eval's tasks, the tasks there, its splits, and its number of examples.
TASKS = {
    "truthfulqa": ("truthfulqa", ["truthfulqa_mc1", "truthfulqa_mc2"], _truthfulqa, 0),
    "mmlu": ("mmlu/default", ["mmlu_astronomy"], _mmlu, MMLU_SHOTS),
    "gsm8k": ("gsm8k", ["gsm8k"], _gsm8k, 5),
    "wikitext": ("wikitext", ["wikitext"], _wikitext, 0),
}


def _load(name, folder, max_new_tokens):
    home, names, read, shots = TASKS[name]
    rows = read(Path(folder))
    splits = datasets.DatasetDict({split: datasets.Dataset.from_list(rows[split]) for split in rows})
    manager, own = TaskManager(include_defaults=False), {"custom_dataset": lambda **_: splits, "num_fewshot": shots}
    configs = [load_yaml(Path(lm_eval.__file__).parent / "tasks" / home / f"{task}.yaml") | own for task in names]
    tasks = list(manager.load(configs)["tasks"].values())
    for task in tasks:
        task.set_fewshot_seed(0)
        if task.config.generation_kwargs:
            task.config.generation_kwargs["max_gen_toks"] = max_new_tokens
    return manager, tasks


def task_requests(name, folder, limit, max_new_tokens):
    """What lm-eval asks of a backend for one of TASKS, with its data from `folder`."""
    _, tasks = _load(name, folder, max_new_tokens)
    for task in tasks:
        task.build_all_requests(limit=limit)
    return [request for task in tasks for request in task.instances]


def run_task(model, name, folder, limit, max_new_tokens=256, **options):
    """The results of `lm_eval.simple_evaluate` for one of TASKS, with its data from `folder`."""
    manager, tasks = _load(name, folder, max_new_tokens)
    return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, limit=limit, bootstrap_iters=0, **options)


def responses(results):
    """Every request's log-likelihood or generated text, in order."""
    samples = results["samples"]  # each document once for each filter
    documents = {(task, one["doc_id"]): one["resps"] for task in samples for one in samples[task]}
    answers = [answer for answers in documents.values() for (answer,) in answers]
    return [answer[0] if isinstance(answer, tuple) else answer for answer in answers]


def metrics(results):
    return {
        f"{task} {name}": value
        for task, values in results["results"].items()
        for name, value in values.items()
        if "," in name and "stderr" not in name
    }
