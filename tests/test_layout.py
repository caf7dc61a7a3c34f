"""What may import what, and that each stage does its job with common.py alone."""

import ast
import graphlib
import importlib
import re
import sys

import killing
import pytest
import support

import common

STAGES = {"tok", "pretrain", "midtrain", "sft", "rl", "core_eval", "chat"}
SOURCES = {path.stem: path.read_text() for path in [*support.ROOT.glob("*.py"), *support.ROOT.glob("tools/*.py")]}


def imported(nodes):
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    return {(getattr(node, "module", None) or alias.name).split(".")[0] for node in imports for alias in node.names}


OURS = {name: imported(ast.walk(ast.parse(source))) & SOURCES.keys() for name, source in SOURCES.items()}


def test_a_stage_imports_only_common_and_no_import_makes_a_cycle():
    assert {path.stem for path in support.ROOT.glob("*.py")} == STAGES | {"common"}
    assert {name: OURS[name] for name in (*STAGES, "common")} == dict.fromkeys(STAGES, {"common"}) | {"common": set()}
    assert set(graphlib.TopologicalSorter(OURS).static_order()) == SOURCES.keys()


def test_a_tool_that_feeds_the_stages_imports_nothing_of_ours():
    feeders = {name for source in SOURCES.values() for name in re.findall(r'feeder\("(\w+)"', source)} | {"trackers"}
    assert {"convert", "tasks"} <= feeders and not any(OURS[name] for name in feeders)


@pytest.mark.parametrize("name", ["common", *sorted(STAGES)])
def test_the_eight_files_need_only_a_few_packages(name):
    allowed = {"common", "jax", "optax", "numpy", "tiktoken", "msgpack", "tqdm"} | (
        {"regex"} if name == "tok" else set()
    )
    assert imported(ast.parse(SOURCES[name]).body) - sys.stdlib_module_names <= allowed


@pytest.mark.parametrize(
    ("command", "tool"),
    [
        ("chat --from BASE --serve", "serve"),
        ("core_eval --report run", "report"),
        ("pretrain --import-nanochat model --out run", "import_nanochat"),
        ("pretrain --dry-run --target h100", "plan"),
        ("sft --from BASE --data a.jsonl --out run --tensorboard", "trackers"),
        ("sft --from BASE --data a.jsonl --preview 1", "preview"),
        ("sft --download-only --data a.csv", "convert"),
        ("sft --download-only --data extra.jsonl", "convert"),
        ("sft --download-only --data a.parquet", "convert"),
        ("sft --download-only --data .", "convert"),
        ("sft --download-only --data a.jsonl --fields prompt=q", "convert"),
        ("sft --download-only --data identity", "tasks"),
        ("tok --data a.csv --out run", "convert"),
    ],
)
def test_an_extra_names_the_file_to_copy(command, tool, tiny_base, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "has_tool", lambda name: False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("question,answer\nq,a\n")
    (tmp_path / "a.parquet").write_text("PAR1")
    support.write_jsonl(tmp_path / "a.jsonl", [{"question": f"{n}?", "answer": "a"} for n in range(9)])
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "weight": 0}]
    support.write_jsonl(tmp_path / "extra.jsonl", [{"messages": turns}])
    stage, *flags = (tiny_base if word == "BASE" else word for word in command.split())
    with pytest.raises(common.UserError, match=rf"^[^\n]*tools/{tool}\.py[^\n]*$"):
        importlib.import_module(stage).main(flags)
    assert not killing.contents(tmp_path / "run")


# ---- Alone. The four stages that train have run so in `runs`.


@pytest.fixture
def runs(once, tiny_tokens):
    return killing.unbroken_runs(once, tiny_tokens)


def test_tok_runs_alone(tmp_path):
    (text := tmp_path / "a.txt").write_text("<|endoftext|>".join(support.generated_text(20)))
    killing.run_alone("tok", tmp_path / "alone", "--data", text, "--vocab-size", 280, "--out", tmp_path / "out")
    corpus = common.Corpus(tmp_path / "out", "train")
    documents = {corpus.tokenizer.decode(document.tokens[1:].tolist()) for document in corpus}
    assert len(documents & set(support.generated_text(20))) >= 18  # the rest are held out, whole or in part


def test_scoring_and_chat_run_alone(runs, tmp_path):
    tasks = ("--tasks", runs / "coins.jsonl", "--max-new-tokens", 2)
    assert "coins" in killing.run_alone("core_eval", tmp_path / "core_eval", "--from", runs / "rl", *tasks).stdout
    hot = ("--seed", 0, "--temperature", 50, "--top-k", 0)  # so that the seed decides, and the reply is never empty
    assert killing.run_alone("chat", tmp_path / "chat", "--from", runs / "rl", "-p", "Coin 1?", *hot).stdout.strip()


def test_rl_alone_takes_bare_prompts_with_a_reward_and_names_the_keys_that_it_ignores(runs, tmp_path):
    prompts = support.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"Flip {n}", "pay": 3} for n in range(9)])
    keep = support.write_jsonl(tmp_path / "b.jsonl", [{"id": n, "question": f"{n}?", "answer": n} for n in range(9)])
    (tmp_path / "mine.py").write_text("def pay(row, reply):\n    return row['pay']\n")
    flags = (
        *killing.stage_flags("rl", None, runs, steps=1),
        "--data",
        prompts,
        "--keep",
        keep,
        "--out",
        tmp_path / "out",
    )
    done = killing.run_alone("rl", tmp_path / "alone", *flags, "--reward", f"{tmp_path}/mine.py:pay")
    assert "ignoring id" in done.stderr and support.read_metrics(tmp_path / "out")[0]["reward"] == 3
