"""Ending early, snapshots, branching from them, mixing token folders, and saving without loss."""

import collections
import itertools
import shutil

import killing
import numpy as np
import pytest
import support

import common
import core_eval
import pretrain
import tok

STEADY = (*support.TINY, "--warmup-steps", 0, "--warmdown-ratio", 0)


@pytest.fixture(autouse=True)
def _jax_has_started(monkeypatch):
    monkeypatch.setattr(common, "start_jax", lambda args: None)


@pytest.fixture
def seen(monkeypatch):
    """The rows of every batch that pretraining takes, as bytes."""
    batches, steps = pretrain._batches, []

    def watched(*arguments):
        for rows in batches(*arguments):
            steps.append([b"".join(piece.tokens.astype(int).tobytes() for piece in row) for row in rows])
            yield rows

    monkeypatch.setattr(pretrain, "_batches", watched)
    return steps


@pytest.fixture(scope="session")
def other_tokens(tiny_tokens, once):
    def make(folder):
        text = support.write_jsonl(folder / "text.jsonl", [text.upper() for text in support.generated_text(100, 1)])
        support.run("tok", "--data", text, "--tokenizer", tiny_tokens, "--out", folder / "tokens")

    return once("other", make) / "tokens"


def saved_steps(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob(f"step_*/{common._MARKER}"))


# ---- The loop

RECORD = "             run.record(state, metrics)  # logs the step, and saves when it is time\n"


def test_a_run_that_breaks_is_finished_at_that_step(tiny_tokens, tmp_path):
    root = support.copy_edited(tmp_path, "pretrain", RECORD + "+            if step == 2:\n+                break\n")
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 9, "--out", (out := tmp_path / "out"))
    assert "ended early, at step 3 of 9" in support.run("pretrain", *flags, root=root).stderr
    for _ in range(2):  # the second time, as if it had died before its summary
        summary, lines = common.read_json(out / "summary.json"), support.read_metrics(out)
        assert (summary["steps"], summary["tokens"], saved_steps(out)) == (3, 3 * 512, [3])
        assert [(line["step"], "val_bpb" in line) for line in lines] == [(1, False), (2, False), (3, True)]
        (out / "summary.json").unlink()
        support.run("pretrain", *flags, root=root)
    rows = common.Corpus(tiny_tokens, "val").first_rows(512, 64, "keep")
    found = common.bits_per_byte(common.load_model(out), rows, common.Layout(8, 64, 1))
    assert found == pytest.approx(summary["last"]["val_bpb"], rel=1e-5)
    assert "nothing to do" in support.run("pretrain", *flags, root=root).stderr


def test_a_break_before_the_step_is_recorded_is_refused(tiny_tokens, tmp_path):
    root = support.copy_edited(tmp_path, "pretrain", "+            if step == 1:\n+                break\n" + RECORD)
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 9, "--out", tmp_path / "out")
    assert "after `run.record`" in support.run("pretrain", *flags, root=root, status=1).stderr
    assert not (tmp_path / "out" / "summary.json").exists()


def test_a_flag_may_hold_a_path_or_a_tuple(tiny_tokens, tmp_path):
    mine = '+    parser.flag("--mine", Path, Path("a"), "")\n+    parser.set_defaults(betas=(0.9, 0.95))\n'
    root = support.copy_edited(tmp_path, "pretrain", mine + "     args = parser.parse_args(argv)\n")
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 1, "--out", tmp_path / "out")
    support.run("pretrain", *flags, root=root)
    assert "nothing to do" in support.run("pretrain", *flags, root=root).stderr
    assert "--mine was a and is now b" in support.run("pretrain", *flags, "--mine", "b", root=root, status=1).stderr


def test_overfitting_is_named_by_the_stage_and_the_report(tiny_tokens, tmp_path, monkeypatch, capsys):
    scores = iter([3.5, 3.35, 3.61, 3.5, 3.35, 3.4])
    monkeypatch.setattr(common, "bits_per_byte", lambda *_: next(scores))
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 6, "--eval-every", 2, "--snapshot-every", 4)
    pretrain.main([*flags, "--out", tmp_path / "base"])
    core_eval.main(["--report", tmp_path])
    for text in (capsys.readouterr().err, (tmp_path / "report.md").read_text()):
        assert "best at step 4, with 3.3500" in text and f"use {tmp_path}/base/step_000004" in text
    pretrain.main([*flags, "--out", tmp_path / "slightly"])
    assert "has overfitted" not in capsys.readouterr().err


# ---- Snapshots and branches


def test_snapshots_stay_even_if_the_run_resumes_without_the_flag(tiny_base, tmp_path, monkeypatch):
    flags = ("--from", tiny_base, "--data", "identity:60", "--examples-per-step", 8, "--num-iterations", 9)
    flags += ("--out", tmp_path, "--save-every", 1)
    support.run("sft", *flags, "--snapshot-every", 2)
    assert saved_steps(tmp_path) == [2, 4, 6, 8, 9]
    for step in (6, 8, 9):  # as if it had stopped
        shutil.rmtree(tmp_path / f"step_{step:06d}")
    assert "resuming from step 4" in support.run("sft", *flags).stderr
    assert saved_steps(tmp_path) == [2, 4, 9]


def test_the_disk_check_counts_snapshots(tiny_base, tiny_tokens, tmp_path, monkeypatch):
    room = common.checkpoint_space(common.load_checkpoint(tiny_base).config, snapshots=2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, room))
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 4, "--out", tmp_path)
    with pytest.raises(common.UserError, match="are free"):
        pretrain.main([*flags, "--snapshot-every", 1])
    pretrain.main([*flags, "--snapshot-every", 2])


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_branches_carry_on_in_the_data_with_their_parents_flags(packing, tiny_tokens, other_tokens, tmp_path, seen):
    data = ("--data", f"{tiny_tokens}:3", f"{other_tokens}:1")
    own = ("--seed", 3, "--weight-decay", 0.1, "--packing", packing, "--snapshot-every", 2)
    pretrain.main([*data, *STEADY, *own, "--num-iterations", 6, "--out", tmp_path / "steady"])
    branch = (*data, "--num-iterations", 2, "--eval-tokens", 512)
    pretrain.main([*branch, "--from", tmp_path / "steady" / "step_000002", "--out", tmp_path / "child"])
    flags = common.read_json(tmp_path / "child" / "summary.json")["flags"]
    assert (flags["seed"], flags["weight_decay"], flags["packing"]) == (3, 0.1, packing)
    pretrain.main([*branch, "--from", tmp_path / "child", "--out", tmp_path / "grandchild"])
    assert seen[6:] == seen[2:6] and len(set(map(tuple, seen))) == 6
    if packing == "keep":  # cropping chooses among 1,000 documents, which here are several epochs
        assert len(set(itertools.chain(*seen))) == 48


def test_a_branch_says_what_it_inherits_and_when_it_will_repeat(tiny_base, tiny_tokens, tmp_path, capsys):
    flags = ("--data", tiny_tokens, "--from", tiny_base, "--num-iterations", 1, "--eval-tokens", 64)
    pretrain.main([*flags, "--seed", 1, "--out", tmp_path])
    said = capsys.readouterr().err
    assert "the optimizer state, --weight-decay 0.28, --packing keep, and" in said and "will come again" in said


# ---- Mixtures


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_a_mixtures_batch_depends_only_on_the_step(packing, tiny_tokens, other_tokens):
    sources = pretrain._open_sources([f"{tiny_tokens}:0.7", f"{other_tokens}:.3"])

    def texts(first):
        steps = itertools.islice(pretrain._batches(sources, packing, common.Layout(4, 64, 1), 0, first), 25 - first)
        decode = sources[0].corpus.tokenizer.decode
        return [decode(np.concatenate([piece.tokens for piece in row]).tolist()) for rows in steps for row in rows]

    assert texts(7) == texts(0)[28:]
    assert collections.Counter("OF THE" in text for text in texts(0)) == {False: 70, True: 30}


def test_a_mixture_reports_each_source(tiny_tokens, other_tokens, tmp_path, capsys):
    flags = (*support.TINY, "--num-iterations", 5, "--out", tmp_path)
    pretrain.main(["--data", f"{tiny_tokens}:3", f"{other_tokens}:1", *flags])
    last, said = support.read_metrics(tmp_path)[-1], capsys.readouterr().err
    one, other = (last[f"val_bpb/{folder}"] for folder in (tiny_tokens, other_tokens))
    assert one != other and last["val_bpb"] == pytest.approx(0.75 * one + 0.25 * other)
    assert "or 1,920 tokens" in said and "or 640 tokens" in said
    with pytest.raises(common.UserError, match="did not begin with"):
        pretrain.main(["--data", f"{tiny_tokens}:1", f"{other_tokens}:1", *flags])


def test_a_mixture_that_cannot_be_is_refused(tiny_tokens, other_tokens, tmp_path):
    text = support.write_jsonl(tmp_path / "text.jsonl", support.generated_text(50, seed=2))
    tok.main(["--data", text, "--vocab-size", 270, "--out", tmp_path / "foreign"])
    for folders, message in [
        ((f"{tiny_tokens}:1", other_tokens), "or give none"),
        ((f"{tiny_tokens}:1", f"{other_tokens}:0"), "above 0"),
        ((tiny_tokens, tiny_tokens), "the same tokens"),
        ((tiny_tokens, tmp_path / "foreign"), "another tokenizer"),
    ]:
        with pytest.raises(common.UserError, match=message):
            pretrain._open_sources([*map(str, folders)])


# ---- Nothing is lost


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    old, new = support.random_checkpoint(seed=0), support.random_checkpoint(seed=1)
    common.save_checkpoint(tmp_path, old)
    before, syncs = sorted(tmp_path.iterdir()), itertools.count()

    def sync(_):
        if next(syncs) == 2:  # the marker's
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(common.os, "fsync", sync)
    with pytest.raises(common.UserError, match="No space"):
        common.save_checkpoint(tmp_path, new)
    assert sorted(tmp_path.iterdir()) == before
    np.testing.assert_equal(common.load_checkpoint(tmp_path).weights, old.weights)
    common.save_checkpoint(tmp_path, new)
    np.testing.assert_equal(common.load_checkpoint(tmp_path).weights, new.weights)


def test_a_users_files_in_a_step_folder_outlive_it(tiny_base, tiny_tokens, tmp_path):
    out = shutil.copytree(tiny_base, tmp_path / "out")
    (mine := out / "step_000006" / "export" / "weights.npz").parent.mkdir()
    mine.write_text("mine")
    flags = killing.stage_flags("pretrain", tiny_tokens, tmp_path, steps=9)
    pretrain.main([*flags, "--out", out, "--overwrite", "--save-every", 1])
    assert mine.read_text() == "mine" and saved_steps(out) == [9]


def test_a_batch_that_does_not_divide_names_the_devices_and_a_batch_that_do():
    with pytest.raises(common.UserError, match="devices: 1, 2, 4, 8. A new run can take --total-batch-size 768"):
        common.make_layout(support.cpu_devices(6), 8, 64, None, "--total-batch-size")
