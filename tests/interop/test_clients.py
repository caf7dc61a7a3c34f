"""lm-evaluation-harness and LangChain, against a server on 127.0.0.1."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import support
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_openai import ChatOpenAI, OpenAI
from serving_support import SHOWN, reciting_checkpoint, serving

import common
import core_eval

TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "query"},
    "write": {"output_type": "generate_until", "generation_kwargs": {"until": ["."], "max_gen_toks": 8}},
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "HF_HOME": tmp_path}
    settings |= {"LANGSMITH_TRACING": "false", "no_proxy": "127.0.0.1", "OPENAI_API_KEY": "secret"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))


def run_harness(model, rows, folder):
    """Each task's samples, from the manual's command."""
    data = {"data_files": {"test": str(support.write_jsonl(folder / "rows.jsonl", rows))}}
    for name, task in TASKS.items():
        shared = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        shared |= {"doc_to_text": "query", "doc_to_target": "query"}
        (folder / f"{name}.yaml").write_text(json.dumps(shared | task))
    manual = re.search(r"^lm_eval (.*?)\n```", (support.ROOT / "docs/chat.md").read_text(), re.M | re.S)[1]
    with serving(model) as server:
        flags = manual.replace("\\\n", "").replace(":8000", f":{server.port}")
        flags = flags.replace("=256", f"={model.config.context}").replace("arc_easy", ",".join(TASKS))
        command = [sys.executable, "-m", "lm_eval", *shlex.split(flags), "--include_path", folder, "--log_samples"]
        done = subprocess.run([*command, "--output_path", folder], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    files = {name: next(folder.rglob(f"samples_{name}_*.jsonl")) for name in TASKS}
    return {name: list(map(json.loads, file.read_text().splitlines())) for name, file in files.items()}


def test_the_harness_gets_core_evals_log_likelihoods(golden_checkpoint, shared, tmp_path):
    model = support.make_model(common.load_checkpoint(golden_checkpoint))
    scorer, tokenizer = core_eval._scorer(model, 1), model.tokenizer
    lines = (shared / "data/eval_bundle/eval_data/commonsense_reasoning/copa.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[:10]]
    rows.append({"query": "The President of the United", "choices": ["States", "café ☕"], "gold": 0})
    samples = run_harness(model, rows, tmp_path)

    greedy = []
    for row, sample in zip(rows, samples["choose"], strict=True):
        start = len(scorer.encode(row["query"]))
        options = [
            core_eval.Option(np.array(scorer.encode(f"{row['query']} {text}")), start) for text in row["choices"]
        ]
        (scores,) = scorer.score([options])
        for option, score, (found, is_greedy) in zip(options, scores, sample["filtered_resps"], strict=True):
            assert float(found) == pytest.approx(-score.loss * (len(option.tokens) - start), abs=1e-3)
            assert str(is_greedy) == str(score.greedy)
            greedy.append(score.greedy)
    assert any(greedy) and not all(greedy)

    for row, whole, written in zip(rows, samples["whole"], samples["write"], strict=True):
        assert float(whole["filtered_resps"][0]) == pytest.approx(-common.score(model, row["query"]).sum(), abs=1e-3)
        ((reply,),) = common.generate(model, [scorer.encode(row["query"])], common.Sampling(8, temperature=0))
        assert written["filtered_resps"] == [tokenizer.spoken(reply.tokens).partition(".")[0]]


def test_langchain_completes_and_chats():
    with serving(support.make_model(reciting_checkpoint()), "--api-key", "secret", "--top-k", 1) as server:
        where = {"base_url": f"http://127.0.0.1:{server.port}/v1", "model": "jaxchat", "max_retries": 0}
        writer, talker = OpenAI(**where), ChatOpenAI(**where)
        assert writer.invoke("A") == "".join(writer.stream("A")) == "abc"
        assert writer.batch(["A", "b", "X"], stop=["Z"]) == ["abc", "c", "Y"]
        groups = OpenAI(**where, n=2).generate(["A", "b"]).generations
        assert [[one.text for one in group] for group in groups] == [["abc", "abc"], ["c", "c"]]

        messages = [SystemMessage("Be"), AIMessage("Hello"), HumanMessage("Hi"), HumanMessage("there")]
        assert talker.invoke(messages).content == "".join(chunk.content for chunk in talker.stream(messages)) == SHOWN
        tool = {"name": "clock", "description": "The time", "parameters": {"type": "object", "properties": {}}}
        assert talker.bind_tools([tool]).invoke("Hi").content == SHOWN
        assert talker.bind(logprobs=True).invoke("Hi").response_metadata["logprobs"]["content"][1]["token"] == "6"
