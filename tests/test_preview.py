"""tools/preview.py, which a chat stage's --preview calls."""

import pytest
import support

import common
import midtrain
import rl
import sft


@pytest.fixture
def preview(once, tmp_path, capsys):
    """What a stage prints of some files' records, at a context of 64 bytes, with its special tokens shortened."""
    model = once("bytes", lambda folder: common.save_checkpoint(folder, support.random_checkpoint(depth=1)))

    def preview(stage, count, *files):
        paths = [support.write_jsonl(tmp_path / f"{at}.jsonl", records) for at, records in enumerate(files)]
        stage.main(["--from", model, "--data", *paths, "--preview", count, "--out", tmp_path / "out"])
        assert not (tmp_path / "out").exists()
        shown, notices = capsys.readouterr()
        shown = shown.replace("<|bos|><|user_start|>", "").replace("<|user_end|><|assistant_start|>", "|")
        return shown.replace("<|assistant_end|>", "$").strip().split("\n\n"), notices

    return preview


@pytest.mark.parametrize("stage", [midtrain, sft])
def test_each_source_is_shown_in_turn_with_its_trained_spans(stage, preview):
    first = [{"question": f"q{n}", "answer": "a"} for n in range(9)]
    shown, _ = preview(stage, 3, first, [{"question": "6x7", "answer": "So <<6*7=42>>42"}])
    call = "6x7|⟦So <|python_start|>6*7<|python_end|>⟧<|output_start|>42<|output_end|>⟦42$⟧"
    assert shown == ["q0|⟦a$⟧", call, "q1|⟦a$⟧"]


def test_it_shows_what_the_context_cuts_off_and_leaves_out(preview):
    shown, notices = preview(sft, 2, [{"question": "q", "answer": "a" * 183}, {"question": "q" * 99, "answer": "a"}])
    assert shown[0] == f"q|⟦{'a' * 60}⟧\n<|bos|>{'a' * 33}⟦{'a' * 30}$⟧" and "is left out" in shown[1]
    assert f"loses {1 - (60 + 31) / (184 + 2):.1%} of the targets" in notices


def test_rl_shows_its_prompt_and_the_answer_to_match(preview):
    shown, _ = preview(rl, 2, [{"question": "a", "answer": "b"}, {"question": "q" * 99, "answer": "b"}])
    assert shown[0] == "a|⟦a sampled reply⟧\nthe answer to match: b" and "left out" in shown[1]
