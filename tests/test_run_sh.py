"""run.sh's presets at a tiny size, and the installed command."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import hub
import pytest
import support

import rl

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


def run(*command, cwd, status=0, **env):
    env = os.environ | TINY | {"RUN_DIR": "my run"} | {name: str(value) for name, value in env.items()}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture
def online(tmp_path):
    with hub.serve() as server:
        hub.stock(server)
        bundle = f"{server.url}/eval_bundle.zip"
        yield server, {"HF_ENDPOINT": server.url, "JAXCHAT_BUNDLE_URL": bundle, "JAXCHAT_DATA": tmp_path / "data"}


@pytest.mark.parametrize(("preset", "shards"), [("speedrun", 171), ("gpu", 27), ("laptop", 2)])
def test_a_preset_runs_on_what_prepare_fetched(preset, shards, online, tmp_path):
    server, env = online
    if preset == "gpu":  # it has the speedrun's mixture, which is slow to generate
        env["MID_FLAGS"] = TINY["MID_FLAGS"] + " --data smoltalk"
    run(support.ROOT / "run.sh", "prepare", preset, cwd=tmp_path, **env)
    assert sum("shard_" in path for path, _ in server.seen) == shards
    assert sorted(os.listdir(tmp_path / "my run")) == [f"{preset}.flags", "tokens"]
    server.seen.clear()
    done = run(support.ROOT / "run.sh", preset, cwd=tmp_path, **env)
    assert not server.seen
    assert "To carry on" in done.stdout
    assert ("cached against full logits" in done.stdout) == (preset != "laptop")
    report = (tmp_path / "my run" / "report.md").read_text()
    assert ("keep_bpb" in done.stderr) == (preset != "gpu")
    assert "hellaswag" in report and "gsm8k" in report and "Before and after rl" in report


# Stands in for Python. It notes each command, and answers the one question that run.sh asks between them.
RECORDER = """#!/bin/sh
printf '%s\\n' "$@" '' >>commands
mkdir -p "$RUN_DIR/tokens" && head -c 4000000 /dev/zero >"$RUN_DIR/tokens/train_00000.tokens"
"""


@pytest.mark.parametrize("preset", [["demo"], ["laptop"], ["gpu"], ["speedrun"], ["own", "python", "python"]])
def test_each_preset_gives_only_flags_that_its_stages_take(preset, tmp_path):
    """At full size, which the tiny runs cannot check since their flags win."""
    (tmp_path / "python").write_text(RECORDER)
    (tmp_path / "python").chmod(0o755)
    env = dict.fromkeys(TINY, "") | {"JAXCHAT_PYTHON": tmp_path / "python"}
    for name in ("step_000009", "notes"):
        (tmp_path / "my run" / "rl" / name).mkdir(parents=True)
    run(support.ROOT / "run.sh", *preset, cwd=tmp_path, FRESH=1, **env)
    stages = set()
    for command in (tmp_path / "commands").read_text().strip().split("\n\n"):
        script, *flags = command.split("\n")
        stage = __import__(os.path.basename(script).removesuffix(".py"))
        stage._parse_args(flags)
        stages.add(stage.__name__)
    assert os.listdir(tmp_path / "my run" / "rl") == ["notes"]
    assert stages >= {"tok", "pretrain", "midtrain", "sft", "core_eval"} and ("chat" in stages) != ("own" in preset)


def recorded(preset, folder, *arguments, script=support.ROOT / "run.sh", **env):
    """The commands that run.sh gives each script, and its notices."""
    (folder / "python").write_text(RECORDER)
    (folder / "python").chmod(0o755)
    (folder / "commands").write_text("")
    done = run(script, preset, *arguments, cwd=folder, JAXCHAT_PYTHON=folder / "python", **env)
    return [command.split("\n") for command in (folder / "commands").read_text().split("\n\n")], done.stderr


@pytest.mark.parametrize("env", [{}, {"SFT_FLAGS": "--data mine.jsonl"}, {"RL_FLAGS": "--fields prompt=q"}])
def test_rl_keeps_the_presets_data_unless_the_data_are_others(env, tmp_path):
    commands, notices = recorded("laptop", tmp_path, **env)
    given = [rl._parse_args(command[1:]) for command in commands if command[0].endswith("/rl.py")]
    assert [bool(args.keep) for args in given] == [not env] * 2
    assert [args.fields for args in given] == [{"prompt": ["q"]} if "RL_FLAGS" in env else None] * 2
    assert ("gets no --keep" in notices) == bool(env)


def test_rl_on_a_users_own_model_keeps_their_chats(tmp_path):
    commands, _ = recorded("own", tmp_path, "text", "my chats", RL_FLAGS="--data q.jsonl")
    training = next(command for command in commands if command[0].endswith("/rl.py") and "--out" in command)
    assert training[-4:] == ["--keep", "./my chats", "--data", "q.jsonl"]


def test_a_run_ends_on_the_flags_that_it_began_with(tmp_path):
    def seeds(script, **env):
        commands, notices = recorded("laptop", tmp_path, script=script, **env)
        return sum(command.count("--seed") for command in commands), "keeps its own flags" in notices

    edited = shutil.copy(support.ROOT / "run.sh", tmp_path / "run.sh")
    edited.write_text(edited.read_text().replace('PRETRAIN="--depth 6', 'PRETRAIN="--seed 5 --depth 6'))
    assert seeds(support.ROOT / "run.sh") == (0, False)
    assert seeds(edited) == (0, True)
    assert seeds(edited, FRESH=1) == seeds(edited) == (1, False)
    record = tmp_path / "my run" / "laptop.flags"
    record.write_bytes(record.read_bytes().replace(b"\nRL ", b"\n\nRL --seed 6 ").replace(b"\n", b"\r\n").strip())
    assert seeds(support.ROOT / "run.sh") == (3, True)  # RL is called twice
    record.write_text("PATH /nowhere")
    assert "each line starts with" in run(edited, "laptop", cwd=tmp_path, status=1).stderr


def test_own_takes_the_files_that_it_is_given_now(tmp_path):
    recorded("own", tmp_path, "text", "chats")
    words = set().union(*recorded("own", tmp_path, "other text", "q & a")[0])
    assert {"./other text", "./q & a:heldout"} <= words and not {"./text", "./chats"} & words


@pytest.mark.parametrize("release", ["c3264af", "5f3dc90"])
def test_a_demo_that_an_earlier_release_began_ends_on_that_releases_flags(release, tmp_path):
    """earlier_demos.json has the commands that each release's run.sh gave."""
    for name in ("tokens", "sft/step_000009", *["sft/edition-2"] * (release == "5f3dc90")):
        (tmp_path / "my run" / name).mkdir(parents=True)
    expected = json.loads((support.ROOT / "tests" / "earlier_demos.json").read_text())[release]
    for _ in range(2):  # the second time, from the record
        commands, _ = recorded("demo", tmp_path, **dict.fromkeys(TINY.keys() - {"JAXCHAT_PYTHON"}, ""))
        found = {os.path.basename(script): " ".join(flags) for script, *flags in commands}
        assert {name: found[name] for name in expected} == expected


def test_the_speedrun_checks_the_settings_that_it_will_train_with(tmp_path):
    (tmp_path / "python").write_text(RECORDER)
    (tmp_path / "python").chmod(0o755)
    env = {"JAXCHAT_PYTHON": tmp_path / "python", "PRETRAIN_FLAGS": "--dtype=float32 --attention-tile 256"}
    run(support.ROOT / "run.sh", "speedrun", cwd=tmp_path, SKIP_CHECK=1, **env)
    assert "--devices-only" in (tmp_path / "commands").read_text()
    (tmp_path / "commands").unlink()
    run(support.ROOT / "run.sh", "speedrun", cwd=tmp_path, **env)
    expected = "check.py --no-sweep --no-cpu --attention-tile 256 --dtype float32 "
    commands = " ".join((tmp_path / "commands").read_text().split())
    assert expected in commands and "--devices-only" not in commands


@pytest.mark.parametrize("preset", ["gpu", "speedrun"])
def test_a_preset_for_accelerators_stops_where_the_check_finds_none(preset, tmp_path):
    (tmp_path / "python").write_text(RECORDER + 'case "$*" in *check.py*--no-cpu*) exit 1;; esac\n')
    (tmp_path / "python").chmod(0o755)
    run(support.ROOT / "run.sh", preset, cwd=tmp_path, status=1, JAXCHAT_PYTHON=tmp_path / "python")
    assert (tmp_path / "commands").read_text().count(".py") == 1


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
    programs = {
        "nvidia-smi": f"[ $1 = -L ] && echo 'GPU 0' || echo '{cards}'",
        "uv": 'echo "$@" >>installed; mkdir -p .venv',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "tests").mkdir()
    for name in ("run.sh", "requirements.txt", "tests/requirements.txt"):
        shutil.copy(support.ROOT / name, tmp_path / name)
    path = f"{tmp_path}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    run(tmp_path / "run.sh", "setup", cwd=tmp_path, PATH=path, JAXCHAT_PYTHON="", JAX_PLATFORMS="")
    assert f"jax[{extra}]==" in (tmp_path / "installed").read_text()
    other = {"cuda12": "cuda13", "cuda13": "cuda12"}[extra]  # a venv that was made on another node
    (tmp_path / f".venv/lib/python3/site-packages/jax_{other}_plugin").mkdir(parents=True)
    (tmp_path / ".venv" / "pyvenv.cfg").touch()
    run(tmp_path / "run.sh", "setup", cwd=tmp_path, PATH=path, JAXCHAT_PYTHON="", JAX_PLATFORMS="")
    assert f"jax[{other}]==" in (tmp_path / "installed").read_text()
    env = {"PATH": path, "JAXCHAT_PYTHON": "", "JAXCHAT_VENV": tmp_path / "tests"}
    assert "is no venv" in run(tmp_path / "run.sh", "setup", cwd=tmp_path, status=1, **env).stderr


def test_sigterm_reaches_the_stage_and_ends_the_pipeline(tmp_path):
    stage = "#!/bin/sh\ntrap 'echo saved; exit 143' TERM\necho started\nfor _ in $(seq 300); do sleep 0.1; done\n"
    (tmp_path / "python").write_text(stage)
    (tmp_path / "python").chmod(0o755)
    env = os.environ | {"JAXCHAT_PYTHON": str(tmp_path / "python"), "RUN_DIR": str(tmp_path)}
    with subprocess.Popen([support.ROOT / "run.sh"], env=env, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "started\n"
        process.terminate()
        assert (process.stdout.read(), process.wait()) == ("saved\n", 143)


def test_a_wrong_preset_is_named(tmp_path):
    assert "no preset called 'demmo'" in run(support.ROOT / "run.sh", "demmo", cwd=tmp_path, status=1).stderr


def test_the_wheel_gives_a_command_that_trains_on_own_data(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=support.ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"jaxchat"}
        (entry_points,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert "jaxchat = jaxchat.__main__:main" in wheel.read(entry_points).decode()
        wheel.extractall(tmp_path / "site")
    (tmp_path / "my text").mkdir()
    (tmp_path / "my text" / "book.txt").write_text("\n".join(support.generated_text(300)))
    (tmp_path / "chats.csv").write_text("prompt,completion\n" + "".join(f"Say {n}.,{n}\n" for n in range(50)))
    jaxchat, env = (sys.executable, "-m", "jaxchat"), {"PYTHONPATH": tmp_path / "site", "RUN_DIR": "", "RL_FLAGS": ""}
    run(*jaxchat, "own", "my text", "chats.csv", cwd=tmp_path, **env)
    assert (tmp_path / "runs" / "own" / "report.md").exists()
    run(*jaxchat, "convert", "chats.csv", "--out", "chats.jsonl", cwd=tmp_path, **env)
    assert (tmp_path / "chats.jsonl").read_text().count("messages") == 50
    assert all((tmp_path / "site/jaxchat/tools" / path.name).exists() for path in support.ROOT.glob("tools/*.*"))
    assert "--depth" in run(*jaxchat, "pretrain", "--help", cwd=tmp_path, **env).stdout
    assert "--trace" in run(*jaxchat, "check", "--help", cwd=tmp_path, **env).stdout
