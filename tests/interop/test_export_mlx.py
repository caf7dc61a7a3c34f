"""A portable export in mlx-lm, which is how Macs run models."""

import export
import mlx.core as mx
import mlx_lm
import numpy as np


def test_mlx_lm_gives_our_logits_and_reply(talker, our_logits, chats, tmp_path):
    export.main(["--from", talker, "--format", "hf", "--out", tmp_path])
    model, tokenizer = mlx_lm.load(str(tmp_path))
    tokens = np.random.default_rng(0).integers(2000, size=48).tolist()
    error = np.abs(np.array(model(mx.array([tokens])))[0] - our_logits(talker, tokens)).max()
    print(f"the largest error is {error:.1e}")
    assert error < 1e-4
    prompt = tokenizer.apply_chat_template(chats["plain"][:-1], add_generation_prompt=True)
    assert mlx_lm.generate(model, tokenizer, prompt, max_tokens=20) == chats["plain"][-1]["content"]
