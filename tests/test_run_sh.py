"""run.sh: its presets at a tiny size, its record, FRESH and REDO, and its set-up."""

import argparse
import contextlib
import importlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import hub
import pytest
import support

import common

RUN_SH = support.ROOT / "run.sh"
CHAT = "--num-iterations 2 --eval-every 0"
TINY = {
    "JAXCHAT_PYTHON": sys.executable,
    "TOK_FLAGS": "--vocab-size 320",
    "PRETRAIN_FLAGS": " ".join([*support.TINY, "--max-seq-len 256 --window-pattern L --num-iterations 2"]),
    "MID_FLAGS": f"{CHAT} --eval-tokens 512",
    "SFT_FLAGS": f"{CHAT} --eval-tokens 512",
    "RL_FLAGS": f"{CHAT} --examples-per-step 2 --num-samples 2 --max-new-tokens 4 --eval-examples 2 --eval-samples 2",
    "EVAL_FLAGS": "--max-per-task 2 --max-new-tokens 4 --eval-tokens 512",
}
STAGES = ["tok", "pretrain", "midtrain", "sft", "rl"]


def environment(**env):
    env = {"RUN_DIR": "my run", "JAXCHAT_PYTHON": sys.executable} | env
    return os.environ | {name: str(value) for name, value in env.items()}


def run(*command, cwd, status=0, **env):
    done = subprocess.run(command, cwd=cwd, env=environment(**env), capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# ---- With the real stages


def stocked(server, folder):
    """The environment in which a preset downloads from this server."""
    hub.stock(server)
    unseen = [{"question": f"{n}+2?", "answer": f"#### {n + 2}"} for n in range(20)]  # RL validates on these
    server.files[hub.address("openai/gsm8k", "main/test-00000-of-00001.parquet")] = hub.parquet(unseen)
    bundle = f"{server.url}/eval_bundle.zip"
    return {"HF_ENDPOINT": server.url, "JAXCHAT_DATA": folder / "data", "JAXCHAT_BUNDLE_URL": bundle}


@pytest.mark.parametrize(("preset", "shards"), [("speedrun", 171), ("laptop", 2)])
def test_a_preset_runs_on_what_prepare_fetched(preset, shards, tmp_path):
    with hub.serve() as server:
        env = stocked(server, tmp_path)
        run(RUN_SH, "prepare", preset, cwd=tmp_path, SKIP_CHECK=1, **env, **TINY)  # real shards would need 36 GB
        assert len({path for path, _ in server.seen if "shard_" in path}) == shards
        assert sorted(os.listdir(tmp_path / "my run")) == [".lock", f"{preset}.flags", "tokens"]
        server.seen.clear()
        done = run(RUN_SH, preset, cwd=tmp_path, **env, **TINY)
        assert not server.seen
    assert "To carry on" in done.stdout and "keep_bpb" in done.stderr
    assert ("cached against full logits" in done.stdout) == (preset != "laptop")
    report = (tmp_path / "my run" / "report.md").read_text()
    assert "hellaswag" in report and "gsm8k" in report and "| pass@1 " in report


def test_a_trial_takes_one_shard_and_a_few_steps_prints_the_hours_and_leaves_nothing(tmp_path):
    """The gpu preset has the speedrun's mixture, which is slow to generate."""
    flags = TINY | {"MID_FLAGS": f"{TINY['MID_FLAGS']} --data smoltalk", "SKIP_CHECK": 1}
    flags["PRETRAIN_FLAGS"] += " --num-iterations 10000000"
    with hub.serve() as server:
        env = stocked(server, tmp_path)
        done = run(RUN_SH, "trial", "gpu", cwd=tmp_path, **env, **flags)
        assert {path for path, _ in server.seen if "shard_" in path} == {*map(hub.shard_address, (0, 6542))}
    hours = {name: float(value) for name, value in re.findall(r"(?m)^(\S.*?) +([\d.]+) hours", done.stdout)}
    assert [*hours] == [
        *("tok", "pretrain", "core_eval: base", "midtrain", "core_eval: mid", "sft", "core_eval: sft"),
        *("rl", "core_eval: rl", "in all"),
    ]
    assert "step 12/12" in done.stderr and hours["pretrain"] > 0.5 * hours["in all"]
    assert os.listdir(tmp_path / "my run") == []


def test_own_data_are_trained_again_only_when_asked_and_only_where_they_differ(tmp_path):
    def write_chats(answer):
        rows = [{"q": f"Is it {n}?", "a": answer} for n in range(50)]
        support.write_jsonl(tmp_path / "my chats.jsonl", rows)

    support.write_jsonl(tmp_path / "text.jsonl", support.generated_text(300))
    write_chats("Yes.")
    flags = TINY | {name: f"{TINY[name]} --fields prompt=q answer=a" for name in ("MID_FLAGS", "SFT_FLAGS")}
    own, folder = (RUN_SH, "own"), tmp_path / "my run"
    done = run(*own, "text.jsonl", "my chats.jsonl", cwd=tmp_path, **flags | {"RL_FLAGS": ""})
    assert "answer: Yes." in done.stderr and "heldout" in (folder / "report.md").read_text()
    before, base = contents(folder), contents(folder / "base")

    write_chats("No.")
    assert "--typo" in run(*own, cwd=tmp_path, status=1, REDO="midtrain", SFT_FLAGS="--typo").stderr
    assert "REDO=midtrain" in run(*own, cwd=tmp_path, status=1, EVAL_FLAGS=f"{TINY['EVAL_FLAGS']} --seed 0").stderr
    assert contents(folder) == before

    assert "answer: No." in run(*own, cwd=tmp_path, FRESH=1).stderr
    assert contents(folder / "base") == base


# ---- With a stand-in for Python, which notes each command

# It trains, fails and waits where the test says, and leaves the tokens that `own` is sized by.
RECORDER = f"""[ "$1" != -c ] || exec '{sys.executable}' "$@"
printf '%s\\n' "$@" '' >>commands
case "$*" in ${{TRAIN:-}}) mkdir -p "$RUN_DIR/base" && echo "$*" >>"$RUN_DIR/base/metrics.jsonl" ;; esac
case "$*" in ${{FAIL:-}}) exit "${{STATUS:-1}}" ;; esac
case "$*" in ${{WAIT:-}}) trap 'echo saved; exit 143' TERM; echo started
    for _ in $(seq 600); do sleep 0.1; done ;; esac
mkdir -p "$RUN_DIR/tokens" && head -c 4000000 /dev/zero >"$RUN_DIR/tokens/train_00000.tokens"
"""


@pytest.fixture
def sh(tmp_path):
    """Runs run.sh, and gives each command that it ran as [script's name, *flags]. `sh.notices` is what it said."""
    python = write_program(tmp_path / "python", RECORDER)

    def sh(*arguments, script=RUN_SH, **env):
        (tmp_path / "commands").write_text("")
        sh.notices = run(script, *arguments, cwd=tmp_path, JAXCHAT_PYTHON=python, **env).stderr
        commands = [command.split("\n") for command in (tmp_path / "commands").read_text().split("\n\n")[:-1]]
        return [[Path(path).stem, *flags] for path, *flags in commands]

    @contextlib.contextmanager
    def waiting(pattern, **env):
        env = environment(JAXCHAT_PYTHON=python, WAIT=pattern, **env)
        with subprocess.Popen([RUN_SH], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout.readline() == "started\n"
                yield process
            finally:
                process.terminate()

    sh.waiting = waiting
    return sh


def trained(commands):
    """The flags of each stage that was asked to train."""
    return {name: " ".join(flags) for name, *flags in commands if "--out" in flags}


@pytest.mark.parametrize("preset", [["demo"], ["laptop"], ["gpu"], ["speedrun"], ["own", "python", "python"]])
def test_each_preset_gives_only_flags_that_its_stages_take(preset, sh, monkeypatch):
    """At full size, which the tiny runs cannot check since their flags win."""

    class Parsed(BaseException):
        pass

    def parse_only(parser, argv=None):
        argparse.ArgumentParser.parse_args(parser, argv)
        raise Parsed

    commands = sh(*preset, FRESH=1, PORTABLE=1, PRETRAIN_FLAGS="--seed 1")
    monkeypatch.setattr(common.Parser, "parse_args", parse_only)
    for name, *flags in commands:
        with pytest.raises(Parsed):
            importlib.import_module(name).main(flags)
    names = {command[0] for command in commands}
    assert names >= {"tok", "pretrain", "midtrain", "sft", "core_eval"}
    assert ("chat" in names) == ("rl" in names) == ("own" not in preset)
    assert ("--no-keep-marks" in trained(commands)["tok"]) == ("speedrun" in preset)


def test_rl_on_a_users_own_model_replays_what_it_was_taught(sh):
    assert trained(sh("own", "text", "chats", RL_FLAGS="--data q.jsonl"))["rl"].endswith("--keep taught --data q.jsonl")


def test_the_speedrun_checks_the_settings_that_it_will_train_with(sh):
    name, *flags = sh("speedrun", PRETRAIN_FLAGS="--dtype=float32 --remat")[0]
    assert (name, flags[:2]) == ("check", ["--no-sweep", "--no-cpu"])
    assert flags[-1].startswith("--like=--depth 24") and flags[-1].endswith(" --dtype=float32 --remat")
    assert sh("speedrun", SKIP_CHECK=1)[0][-1] == "--devices-only"


def test_a_disk_that_is_too_small_stops_a_preset_before_anything_is_downloaded(sh):
    commands = sh("speedrun", FAIL="*--preset-in*", status=1)
    assert [name for name, *_ in commands] == ["check", "pretrain"]
    assert commands[1][4].startswith("--tok=--data climbmix:170") and commands[1][-2:] == ["--stages", "4"]
    assert "--preset-in" not in str(sh("speedrun", SKIP_CHECK=1))


def test_bytecode_is_kept_apart_where_it_is_not_wanted_beside_the_source(tmp_path):
    python = write_program(tmp_path / "python", 'echo "${PYTHONDONTWRITEBYTECODE:-kept} $PYTHONPYCACHEPREFIX"')
    env = {"JAXCHAT_PYTHON": python, "XDG_CACHE_HOME": "/cache", "PYTHONPYCACHEPREFIX": ""}
    said = [run(RUN_SH, "check", cwd=tmp_path, PYTHONDONTWRITEBYTECODE=value, **env).stdout for value in ("1", "")]
    assert said == ["kept /cache/jaxchat/bytecode\n", "kept \n"]


@pytest.mark.parametrize("preset", ["gpu", "speedrun"])
def test_a_preset_for_accelerators_stops_where_the_check_finds_none(preset, sh):
    assert len(sh(preset, FAIL="*check.py*--no-cpu*", status=1)) == 1
    assert [*trained(sh("prepare", preset, FAIL="*check.py*"))] == ["tok"]


@pytest.mark.parametrize(
    ("arguments", "env", "said"),
    [
        (["demmo"], {}, "no preset called 'demmo'"),
        ([], {"REDO": "mid"}, "not 'mid'"),
        (["demo", "--depth"], {}, "unexpected argument '--depth'"),
        (["own"], {"TEXT": "a", "CHATS": "b"}, "usage: ./run.sh own"),
        (["own", "text"], {}, "usage: ./run.sh own"),
        (["prepare"], {}, "usage: ./run.sh prepare"),
    ],
)
def test_a_wrong_command_is_named(arguments, env, said, sh, tmp_path):
    assert sh(*arguments, status=1, **env) == [] and said in sh.notices
    assert not (tmp_path / "my run").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_reaches_the_stage_and_ends_the_pipeline(number, sh):
    ignored = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, run.sh would inherit that
    with sh.waiting("*tok.py*") as process:
        signal.signal(signal.SIGHUP, ignored)
        process.send_signal(number)
        assert (process.stdout.read(), process.wait()) == ("saved\n", 143)


# ---- FRESH and REDO


@pytest.mark.parametrize(
    ("env", "first"), [({"FRESH": 1}, 0), *(({"REDO": name}, at) for at, name in enumerate(STAGES)), ({}, 5)]
)
def test_redo_lets_a_stage_and_those_after_it_overwrite_and_deletes_nothing(env, first, sh, tmp_path):
    for name in ("base", "mid", "sft", "rl"):
        (tmp_path / "my run" / name / "step_000009").mkdir(parents=True)
        for file in ("summary.json", "eval.json", "metrics.jsonl", "step_000009/weights.npz"):
            (tmp_path / "my run" / name / file).write_text(file)
    before = contents(tmp_path / "my run")
    assert [name for name, *flags in sh(**env) if "--overwrite" in flags] == STAGES[first:]
    assert before.items() <= contents(tmp_path / "my run").items()


def test_a_redo_that_was_stopped_is_finished_with_its_flags_and_a_plain_command_overwrites_nothing(sh):
    sh(SFT_FLAGS="--seed 1")
    with sh.waiting("*midtrain.py*--out*", REDO="midtrain", SFT_FLAGS="--seed 2"):
        pass
    assert trained(sh(REDO="midtrain"))["sft"].endswith("--seed 2") and "--overwrite" not in str(sh())


@pytest.mark.parametrize("name", ["TOK", "PRETRAIN", "MID", "SFT", "RL", "EVAL"])
def test_a_typo_is_refused_before_any_stage_may_overwrite(name, sh):
    plain = sh(SFT_FLAGS="--seed 1")
    refused = sh(FRESH=1, FAIL="*--typo*", status=1, **{f"{name}_FLAGS": "--typo"})
    assert "--overwrite" not in str(refused[:-1]) and "--typo" in str(refused[-1])
    assert sh() == plain


def test_a_command_that_a_later_stage_refuses_is_forgotten(sh):
    plain = sh(SFT_FLAGS="--seed 1")
    sh(SFT_FLAGS="--seed 2", RL_FLAGS="--seed 2", FAIL="*sft.py*--out*", status=1)
    assert "does not remember this command" in sh.notices and sh() == plain


def test_a_run_that_is_alive_is_left_alone(sh):
    plain = sh()
    with sh.waiting("*rl.py*"):
        assert sh(FRESH=1, SFT_FLAGS="--seed 2", status=1) == [] and "another run is writing" in sh.notices
    assert sh() == plain


def test_a_stage_that_was_started_by_hand_is_left_alone(sh, tmp_path):
    with common.lock_folder(tmp_path / "my run" / "sft"):
        assert sh(FRESH=1, status=1) == [] and "another run is writing" in sh.notices


def test_only_the_first_of_several_hosts_locks_and_reports(sh):
    with sh.waiting("*rl.py*", JAXCHAT_COORDINATOR="127.0.0.1:9", JAXCHAT_HOST_ID=0):
        commands = sh(JAXCHAT_COORDINATOR="127.0.0.1:9", JAXCHAT_HOST_ID=1, FRESH=1)
    assert [*trained(commands)] == STAGES and "--report" not in str(commands)
    assert sh(JAXCHAT_COORDINATOR="127.0.0.1:9", JAXCHAT_HOST_ID=0)[-1][1] == "--report"


# ---- The record


def test_a_run_remembers_what_it_was_asked_for_until_it_is_asked_for_another(sh):
    asked = {name: f"--seed {at}" for at, name in enumerate(TINY) if name.endswith("FLAGS")}
    first = sh(**asked | {"PORTABLE": 1, "MID_FLAGS": "--data a\\b $HOME\n  'c'"})
    assert sh() == first and 'remembers SFT_FLAGS="--seed 4"' in sh.notices
    assert [name for name, flags in trained(first).items() if "--portable" in flags] == ["tok", "pretrain"]
    second = sh(SFT_FLAGS="--seed 9", RL_FLAGS="", PORTABLE=0)
    assert sh() == second and "--portable" not in str(second)
    flags = trained(sh(FRESH=1))
    assert flags["sft"].endswith("4096 --seed 9") and "--seed" not in flags["rl"] and "$HOME 'c'" in flags["midtrain"]


@pytest.mark.parametrize("stop", [{"STATUS": 137}, {"STATUS": 143}, {"STATUS": 1, "TRAIN": "*pretrain.py*"}])
def test_stages_that_had_not_begun_get_their_flags_after_a_stop(stop, sh):
    sh(SFT_FLAGS="--data mine.jsonl", FAIL="*pretrain.py*", status=stop["STATUS"], **stop)
    assert trained(sh())["sft"].endswith("--data mine.jsonl")


def test_own_remembers_its_files_and_takes_those_that_it_is_given_now(sh, tmp_path):
    sh("own", "text", "chats")
    commands = sh("own", "other  text", "/q & a")
    words = set().union(*commands)
    assert {f"{tmp_path}/other  text", "/q & a"} <= words and f"{tmp_path}/chats" not in words
    assert sh("own") == commands


def test_a_run_ends_on_the_preset_that_it_began_with(sh, tmp_path):
    def seeds(script, **env):
        commands = sh("laptop", script=script, **env)
        return sum(command.count("--seed") for command in commands), "keeps its own" in sh.notices

    (tmp_path / "tools").symlink_to(support.ROOT / "tools")
    edited = shutil.copy(RUN_SH, tmp_path / "run.sh")
    edited.write_text(edited.read_text().replace('PRETRAIN="--depth 6', 'PRETRAIN="--seed 5 --depth 6'))
    assert seeds(RUN_SH) == (0, False)
    assert seeds(edited) == seeds(edited, REDO="tok") == (0, True)
    assert seeds(edited, FRESH=1) == seeds(edited) == (2, False)  # the check of the disk has it too
    record = tmp_path / "my run" / "laptop.flags"
    record.write_bytes(record.read_bytes().replace(b"\nRL ", b"\n\nRL --seed 6 ").replace(b"\n", b"\r\n").strip())
    assert seeds(RUN_SH) == (4, True)  # each is called twice
    record.write_text("PATH /nowhere")
    assert sh("laptop", status=1) == [] and "each line starts with" in sh.notices


def test_a_record_that_has_only_the_preset_resumes(sh, tmp_path):
    """As the last release wrote it."""
    lines = ["TOK --data @TEXT --vocab-size 8192 --keep-marks", "PRETRAIN", "MID --data @CHATS --fit-data"]
    lines += ["SFT --data @CHATS --fit-data --init-lr-frac 0.5", "RL", "KEEP --keep @CHATS", "BASE_EVAL --tasks bpb"]
    lines += ["MID_EVAL", "CHAT_EVAL --tasks @CHATS:heldout --max-per-task 200 --max-new-tokens 256"]
    (tmp_path / "my run").mkdir()
    (tmp_path / "my run" / "own.flags").write_text("\n".join(lines) + "\n")
    commands = sh("own", "/text", "/my chats")
    assert trained(commands)["sft"].endswith("--data /my chats --fit-data --init-lr-frac 0.5")
    assert "/my chats:heldout" in commands[-1] and sh("own") == commands


# ---- Set-up


@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        ("580.65.06, 12.0", "cuda13"),
        ("590.44.01, 7.5\n590.44.01, 9.0", "cuda13"),
        ("575.57.08, 9.0", "cuda12"),
        ("580.65.06, 9.0\n580.65.06, 7.0", "cuda12"),
        ('Field "compute_cap" is not a valid field to query.', "cuda12"),
    ],
)
def test_setup_installs_the_cuda_that_the_driver_and_cards_allow(cards, extra, tmp_path):
    write_program(tmp_path / "nvidia-smi", f"[ $1 = -L ] && echo 'GPU 0' || echo '{cards}'")
    write_program(tmp_path / "uv", 'echo "$@" >>installed; mkdir -p .venv')
    for name in ("run.sh", "requirements.txt"):
        shutil.copy(support.ROOT / name, tmp_path / name)
    path = f"{tmp_path}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    env = {"cwd": tmp_path, "PATH": path, "JAXCHAT_PYTHON": "", "JAX_PLATFORMS": ""}
    run(tmp_path / "run.sh", "setup", **env)
    assert f"jax[{extra}]==" in (tmp_path / "installed").read_text()
    other = {"cuda12": "cuda13", "cuda13": "cuda12"}[extra]  # a venv that was made on another node
    (tmp_path / f".venv/lib/python3/site-packages/jax_{other}_plugin").mkdir(parents=True)
    (tmp_path / ".venv" / "pyvenv.cfg").touch()
    run(tmp_path / "run.sh", "setup", **env)
    assert f"jax[{other}]==" in (tmp_path / "installed").read_text()
    assert "is no venv" in run(tmp_path / "run.sh", "setup", status=1, JAXCHAT_VENV=tmp_path, **env).stderr


def test_the_test_command_lints_and_passes_its_arguments_to_pytest(tmp_path):
    python = write_program(tmp_path / "python", 'echo "$JAX_PLATFORMS $*"')
    lines = run(RUN_SH, "test", "-k", "one", cwd=tmp_path, JAXCHAT_PYTHON=python, JAX_PLATFORMS="").stdout.splitlines()
    assert [line.split()[2] for line in lines] == ["ruff", "ruff", "mypy", "pytest"]
    assert lines[-1].startswith("cpu ") and lines[-1].endswith(" -k one")
