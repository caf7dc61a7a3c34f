"""What lies in tools/: it is loaded only when asked for, makes no cycle, and reads what common.py does not."""

import ast
import graphlib
import inspect
import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
import test_shapes
import write_plain

import chat
import common
import core_eval
import midtrain
import pretrain
import rl
import sft
import tok

TOKENIZER = support.byte_tokenizer()
USER, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


def test_a_stage_imports_only_common_and_no_import_makes_a_cycle():
    sources = {path.stem: path.read_text() for path in [*support.ROOT.glob("*.py"), *support.ROOT.glob("tools/*.py")]}
    graph = {}
    for name, source in sources.items():
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
        imported = {getattr(node, "module", alias.name) for node in nodes for alias in node.names} & sources.keys()
        assert imported <= {"common"} or not (support.ROOT / f"{name}.py").exists()
        graph[name] = imported | set(re.findall(r'load_tool\("(\w+)"', source))
    assert graph["common"] == {"convert", "trackers"} and graph["chat"] == {"common", "serve"}
    graphlib.TopologicalSorter(graph).prepare()


@pytest.fixture
def no_tools(tmp_path, monkeypatch):
    monkeypatch.setattr(common, "_TOOLS", tmp_path / "tools")
    monkeypatch.setattr(common, "start_jax", lambda *_: None)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("stage", "flags", "tool"),
    [
        (chat, "--from BASE --serve", "serve"),
        (core_eval, "--report run", "report"),
        (pretrain, "--import-nanochat model --out run", "import_nanochat"),
        (pretrain, "--dry-run --target h100", "stand_ins"),
        (sft, "--from BASE --data identity:9 --out run --tensorboard", "trackers"),
        (sft, "--download-only --data a.csv", "convert"),
        (sft, "--download-only --data extra.jsonl", "convert"),
        (sft, "--download-only --data extra.parquet", "convert"),
        (sft, "--download-only --fields prompt=q", "convert"),
        (tok, "--data a.csv --out run", "convert"),
    ],
)
def test_an_extra_names_the_file_to_copy(tiny_base, no_tools, tmp_path, stage, flags, tool):
    (tmp_path / "a.csv").write_text("question,answer\nq,a\n")
    support.write_jsonl(tmp_path / "extra.jsonl", [{"messages": [USER, REPLY | {"weight": 0}]}])
    pq.write_table(pa.table({"question": ["q"], "answer": ["a"], "system": ["s"]}), tmp_path / "extra.parquet")
    with pytest.raises(common.UserError, match=rf"^[^\n]*tools/{tool}.py; copy it into [^\n]*$"):
        stage.main([tiny_base if flag == "BASE" else flag for flag in flags.split()])
    assert not (tmp_path / "run").exists()


def test_a_server_without_its_page_says_so(tiny_base, tmp_path):
    root = support.copy_alone("chat", tmp_path / "alone")
    (root / "tools").mkdir()
    shutil.copy(support.ROOT / "tools" / "serve.py", root / "tools")
    assert "tools/chat.html" in support.run("chat", "--from", tiny_base, "--serve", root=root, status=1).stderr


def load(path, fields=None):
    return common.load_conversations(common.Source(str(path)), TOKENIZER, fields=fields)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"messages": [USER, REPLY]}, "a"),
        ({"messages": [{"role": "system", "content": ""}, USER, REPLY, USER]}, "a"),
        ({"question": "q", "answer": "a"}, "a"),
        ({"messages": [USER], "answer": "a"}, "a"),
        ({"messages": [USER, REPLY], "answer": "7"}, "7"),
        ({"messages": [USER, REPLY], "answer": "a", "letters": ["a", "b"]}, "a"),
    ],
)
def test_a_plain_record_needs_no_tool_and_reads_as_it_would_with_one(record, answer, suffix, tmp_path, request):
    def read(record):
        if suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
        support.write_jsonl(tmp_path / "a.jsonl", [record])
        return load(tmp_path / f"a{suffix}")

    converted = read(record | {"id": 1})
    request.getfixturevalue("no_tools")
    assert read(record) == converted == [common.Conversation([USER, REPLY], answer, (*record.get("letters", ()),))]
    assert load(tmp_path / f"a{suffix}", {"answer": []})[0].row == record


SHAPES = {
    "choices.jsonl": {"system": "s", "question": "q", "choices": ["x", "y"], "answer": 1},
    "solution.jsonl": {"problem": "q", "solution": "So <<6*7=42>>42 it is", "answer": 42},
}


@pytest.mark.parametrize("name", [*test_shapes.RIGHT, *SHAPES])
def test_what_convert_writes_is_plain_and_reads_the_same(name, tmp_path, request):
    source = support.write_jsonl(tmp_path / name, [SHAPES[name]]) if name in SHAPES else test_shapes.case(name)
    write_plain.main([source, "--out", tmp_path / "plain.jsonl"])
    expected = load(source)
    request.getfixturevalue("no_tools")
    assert load(tmp_path / "plain.jsonl") == expected


def test_convert_writes_documents_and_replaces_nothing(tmp_path):
    (tmp_path / "a.csv").write_text("id;Body\n1;Ça va\n", "utf-16")
    flags = [tmp_path / "a.csv", "--text-column", "body", "--out", tmp_path / "a.jsonl"]
    write_plain.main(flags)
    with pytest.raises(common.UserError, match="does not exist yet"):
        write_plain.main(flags)
    assert (tmp_path / "a.jsonl").read_text("utf-8") == '{"text": "Ça va"}\n'


@pytest.mark.parametrize("stage", [pretrain, midtrain, sft, rl])
def test_each_flag_says_for_itself_whether_it_is_in_the_recipe(stage):
    args, config = stage._parse_args(["--data", "a", "--out", "b"]), stage is pretrain
    recipe = common._recipe_flags(args, config)
    assert "--seed" in recipe and not recipe.keys() & {"--data", "--save-every", "--device-batch-size"}
    unmarked = type(args)(**vars(args) | {"_not_recipe": set()})  # as in the scripts of earlier releases
    assert (
        common._recipe_flags(unmarked, config).keys() - {"--json", "--snapshot-every", "--mfu", "--tokens-per-s"}
        == recipe.keys()
    )
    args.era = args.optimizer = "mine"  # a user's flags, which have the names of pretrain.py's
    assert ({"--era", "--optimizer"} <= common._recipe_flags(args, config).keys()) == (stage is not pretrain)


def test_a_dry_run_can_print_its_plan_as_json():
    plan = json.loads(support.run("pretrain", "--depth", 12, "--dry-run", "--json").stdout)
    assert (plan["width"], plan["total_batch_size"], plan["weight_decay"]) == (768, 2**19, 0.28)


def test_an_edit_to_plain_attention_is_noticed_so_that_no_kernel_can_ignore_it(monkeypatch):
    assert not common._is_attention_edited()
    source = inspect.getsource(common._plain_attention)
    for old, new, is_edit in (("# causal", "# my note", False), ("<= window", "<= min(window, 256)", True)):
        assert old in source
        monkeypatch.setattr(inspect, "getsource", lambda _, edited=source.replace(old, new): edited)  # noqa: B008
        assert common._is_attention_edited() == is_edit
