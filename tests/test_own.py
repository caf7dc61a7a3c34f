"""Training on a user's conversations: how long, what is held out, the warnings, and doing a stage again."""

import json
import shutil

import pytest
import support
from test_run_sh import TINY, recorded, run

import common
import core_eval
import midtrain
import sft


def write_chats(path, count, answer="Yes."):
    return support.write_jsonl(path, [{"question": f"Is it {n}?", "answer": answer} for n in range(count)])


@pytest.mark.parametrize(("stage", "epochs"), [(midtrain, 3), (sft, 2)])
def test_fit_data_sizes_a_stage(stage, epochs, tiny_base, tmp_path, monkeypatch):
    def planned(count, *flags):
        data = write_chats(tmp_path / "chats.jsonl", count)
        with pytest.raises(StopIteration) as stopped:
            stage.main(["--from", tiny_base, "--data", data, "--out", tmp_path / "out", *flags])
        return stopped.value.value

    def start(self, config, tokenizer, base, devices, layout, steps, rates):
        raise StopIteration(steps)

    monkeypatch.setattr(common, "start_jax", lambda args: None)
    monkeypatch.setattr(common.Run, "start", start)
    assert planned(100) < 10 and planned(100, "--fit-data") == 100
    assert planned(6000, "--fit-data") == pytest.approx(epochs * planned(6000), abs=1)
    assert planned(100, "--fit-data", "--num-iterations", 7) == 7


def test_the_heldout_split_is_what_training_leaves_out(tmp_path):
    chats, tokenizer = write_chats(tmp_path / "chats.jsonl", 100), support.byte_tokenizer()
    held_out = common.load_conversations(common.parse_source(f"{chats}:heldout"), tokenizer)
    for seed in range(2):
        train, val = common.load_mixture([f"{chats}:x2"], None, tokenizer, seed)
        assert val == held_out and len(val) == 4 and not any(row in train for row in val)


@pytest.mark.parametrize(
    ("scores", "is_tuning", "said"),
    [
        ({5: 2.0, 6: 1.9}, True, "still falling fast"),
        ({5: 2.0, 6: 1.9}, False, ""),
        ({150: 1.5, 200: 1.47}, True, ""),
        ({150: 0.001, 200: 0.002}, True, ""),
        ({150: 1.5, 200: 1.6}, True, "overfitted"),
    ],
)
def test_the_end_of_validation_is_judged(scores, is_tuning, said, tmp_path):
    support.write_jsonl(tmp_path / "metrics.jsonl", [{"step": step, "val_bpb": bpb} for step, bpb in scores.items()])
    warning = common._judge_validation(tmp_path, is_tuning)
    assert said in warning if said else warning is None


def test_a_short_stage_warns_and_a_fitted_one_has_learned(tiny_base, tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl", 100, "That is so, and always was.")
    flags = ("--from", tiny_base, "--data", chats, "--init-lr-frac", 4)
    notices = support.run("midtrain", *flags, "--num-iterations", 4, "--out", tmp_path / "short").stderr
    assert "still falling fast" in notices and "ended none of 3 replies" in notices and "--fit-data" in notices
    support.run("midtrain", *flags, "--fit-data", "--out", tmp_path / "mid")
    flags = (*flags, "--from", tmp_path / "mid", "--fit-data")
    assert "warning" not in support.run("sft", *flags, "--out", tmp_path / "fitted").stderr
    done = support.run("core_eval", "--from", tmp_path / "fitted", "--tasks", f"{chats}:heldout", "--show", 2)
    assert done.stderr.count("reply:  That is so, and always was.\nanswer: That is so") == 2 and "1.0000" in done.stdout


def test_changed_conversations_are_named_and_redo_keeps_pretraining(tmp_path):
    support.write_jsonl(tmp_path / "text.jsonl", support.generated_text(300))
    write_chats(tmp_path / "my chats.jsonl", 50)
    own, folder = (support.ROOT / "run.sh", "own", "text.jsonl", "my chats.jsonl"), tmp_path / "my run"
    assert "answer: Yes." in run(*own, cwd=tmp_path, RL_FLAGS="").stderr
    assert "my chats.jsonl:heldout" in (folder / "report.md").read_text()
    shutil.copytree(folder / "sft", tmp_path / "earlier")

    write_chats(tmp_path / "my chats.jsonl", 50, "No.")
    error = run(*own, cwd=tmp_path, status=1, RL_FLAGS="").stderr.splitlines()[-1]
    assert "my chats.jsonl as it is now" in error and "REDO=midtrain" in error
    notices = run(*own, cwd=tmp_path, REDO="midtrain", RL_FLAGS="").stderr
    assert "base is finished; nothing to do" in notices and "answer: No." in notices

    shutil.copytree(tmp_path / "earlier", folder / "sft", dirs_exist_ok=True)
    core_eval.main(["--report", folder])
    report = (folder / "report.md").read_text()
    assert "not trained from the models here: sft" in report and "| mid" in report and "| sft" not in report


@pytest.mark.parametrize(
    ("redo", "left"), [("tok", 0), ("pretrain", 0), ("midtrain", 1), ("sft", 2), ("rl", 3), ("", 4)]
)
def test_redo_discards_a_stage_and_those_after_it(redo, left, tmp_path):
    summaries = [tmp_path / "my run" / name / "summary.json" for name in ("base", "mid", "sft", "rl")]
    for path in summaries:
        path.parent.mkdir(parents=True)
        path.touch()
    commands, _ = recorded("demo", tmp_path, REDO=redo)
    assert [path for path in summaries if path.exists()] == summaries[:left]
    assert any("--overwrite" in command for command in commands) == (redo == "tok")


def test_a_wrong_stage_to_redo_is_named(tmp_path):
    assert "not 'mid'" in run(support.ROOT / "run.sh", cwd=tmp_path, status=1, REDO="mid").stderr


def test_the_held_out_questions_are_read_as_sft_reads_them(tmp_path):
    def asked(flags):
        commands, _ = recorded("own", tmp_path, "text", "chats", SFT_FLAGS=flags)
        return [core_eval._parse_args(command[1:]).fields for command in commands if "./chats:heldout" in command]

    assert asked("--fields prompt=a-b answer=c --seed 1") == [{"prompt": ["a-b"], "answer": ["c"]}] * 3
    assert asked("--val-data other.jsonl") == [] and asked("--fit-data --skip-bad") == [{"skip-bad": []}] * 3
    assert "heldout" not in json.dumps(recorded("own", tmp_path, "text", "chats:50")[0])


def test_a_folder_of_conversations_has_the_fingerprint_of_earlier_releases(tmp_path):
    files = [tmp_path / "README.md", write_chats(tmp_path / "a.jsonl", 5), tmp_path / "dataset_info.json"]
    for notes in files[::2]:
        notes.write_text("{}")
    assert common.fetch_sources([str(tmp_path)]) == f"files-{common.fingerprint_files(files)}"
    assert len(common.load_conversations(common.Source(str(tmp_path)), support.byte_tokenizer())) == 5


def test_an_own_run_of_an_earlier_release_keeps_its_flags(tmp_path):
    (tmp_path / "my run" / "tokens").mkdir(parents=True)
    words = json.dumps(
        recorded("own", tmp_path, "text", "chats", **dict.fromkeys(TINY.keys() - {"JAXCHAT_PYTHON"}, ""))
    )
    assert "./chats:x3" in words and not any(new in words for new in ("--keep-marks", "--fit-data", "heldout"))
