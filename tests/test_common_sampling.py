"""common.py's cache, sampling and calculator, and the rollouts that RL trains on."""

import functools
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support

import common
import rl
from common import Reply, Sampling

TOKENIZER = support.byte_tokenizer()
SPECIAL = TOKENIZER.special
ENDS = (SPECIAL.bos, SPECIAL.assistant_end)
CHECKPOINT = support.random_checkpoint(context=256)  # windows of 128 and 256
CONFIG = CHECKPOINT.config


def with_weights(weights):
    return CHECKPOINT._replace(weights=CHECKPOINT.weights | weights)


def random_tokens(length, seed=0):
    return np.random.default_rng([seed, length]).integers(0, 256, length).tolist()


@functools.partial(jax.jit, static_argnums=0)
def run(devices, params, tokens, past=None):
    hidden, cache = common.forward(CONFIG, devices, params, tokens, past)
    return common.logits(CONFIG, params["lm_head"], hidden), cache


def full_pass(model, tokens):
    """The logits after each of `tokens`, with no cache."""
    padded = np.array([tokens + [0] * (192 - len(tokens))])
    return np.asarray(run(model.devices, jax.device_get(model.params), padded)[0], np.float64)[0, : len(tokens)]


def feed(model, cache, tokens, starts):
    past = cache, np.array(starts)
    return run(model.devices, jax.device_get(model.params), np.array(tokens), past)


def junk_cache(rows):
    """Whatever a cache holds past a row's position must not matter."""
    layers = np.random.default_rng(0).standard_normal((CONFIG.depth, rows, 1, 192, 16), np.float32)
    return common.Cache(np.full((rows, 192), 9, np.int32), [{"k": junk, "v": junk} for junk in layers])


def in_bursts(model, prompt, sampling, steps, place=0):
    """The reply to a prompt at that place among `generate`'s, decoded alone and `steps` at a time."""
    row = common.Continuation(prompt, sampling, place, 0)
    cache = common.fill_cache(model, [prompt], 1, common.bucket(len(prompt) + sampling.max_tokens))
    while not row.done:
        cache = common.advance(model, cache, [row], steps)
    return row.reply


def log_softmax(scores):
    return scores - np.log(np.exp(scores).sum(axis=-1, keepdims=True))


def assert_greedy(model, prompt, reply):
    """Every token that the model chose is the best one of a full pass over all that came before."""
    best = full_pass(model, prompt + reply.tokens).argmax(axis=-1)[len(prompt) - 1 : -1]
    assert best[reply.sampled].tolist() == np.array(reply.tokens)[reply.sampled].tolist()


def scripted(script):
    """A random model, except that each token of `script` is followed by the next one, whatever came before."""
    weights = {name: array.copy() for name, array in CHECKPOINT.weights.items()}
    channels = range(len(script) - 1)  # one for each link, which nothing else writes to
    weights["tables.wte"][:, channels] = weights["tables.wte"][script[:-1]] = 0
    weights["tables.wte"][script[:-1], channels] = 1
    weights["lm_head"][:, channels] = weights["lm_head"][SPECIAL.bos :] = 0
    weights["lm_head"][script[1:], channels] = 4
    weights["smear_lambda"][:] = 0.02
    for name in weights:
        if name.endswith("_proj"):
            weights[name][channels] = 0
    return support.make_model(with_weights(weights))


def call(expression):
    return [SPECIAL.python_start, *expression.encode(), SPECIAL.python_end]


def output(result):
    return [SPECIAL.output_start, *result.encode(), SPECIAL.output_end]


QUESTION = TOKENIZER.prompt([{"role": "user", "content": "How much?"}])


@pytest.fixture(scope="module")
def model():
    return support.make_model(CHECKPOINT)


# ---- The cache


def test_cached_logits_equal_the_full_pass_past_the_short_window(model):
    tokens = random_tokens(190)
    scores, cache = feed(model, junk_cache(1), [tokens[:140]], [0])
    found = list(np.asarray(scores)[0])
    for position in range(140, 190):
        scores, cache = feed(model, cache, [[tokens[position]]], [position])
        found.append(np.asarray(scores)[0, 0])
    np.testing.assert_allclose(found, full_pass(model, tokens), atol=1e-5)


@pytest.mark.parametrize("sizes", [[9], [4, 5], [1] * 9])
def test_nine_tokens_give_the_same_logits_however_they_are_fed(model, sizes):
    tokens, cache, found = random_tokens(9), junk_cache(1), []
    for size in sizes:
        scores, cache = feed(model, cache, [tokens[len(found) : len(found) + size]], [len(found)])
        found.extend(np.asarray(scores)[0])
    np.testing.assert_allclose(found, full_pass(model, tokens), atol=1e-5)


def test_nine_tokens_give_the_same_logits_beside_a_longer_prompt(model):
    short, long = random_tokens(9), random_tokens(25)
    _, cache = run(model.devices, jax.device_get(model.params), np.array([short[:4] + [0] * 16, long[:20]]))
    room = [(0, 0), (0, 0), (0, 5), (0, 0)]
    cache = common.Cache(np.pad(cache.tokens, room[1:3]), jax.tree.map(lambda x: np.pad(x, room), cache.layers))
    scores, _ = feed(model, cache, [short[4:], long[20:]], [4, 20])
    np.testing.assert_allclose(scores[0], full_pass(model, short)[4:], atol=1e-5)
    np.testing.assert_allclose(scores[1], full_pass(model, long)[20:], atol=1e-5)


def test_greedy_replies_follow_the_full_pass_past_the_short_window(model):
    prompts = [random_tokens(length) for length in (1, 140, 9, 120)]
    replies = common.generate(model, prompts, Sampling(50, temperature=0))
    for prompt, (reply,) in zip(prompts, replies, strict=True):
        assert len(reply.tokens) == 50 or reply.tokens[-1] in ENDS
        assert_greedy(model, prompt, reply)
    assert len(replies[1][0].tokens) == 50


# ---- Sampling


@pytest.mark.parametrize("top_k", [0, 10_000])
def test_flat_logits_give_independent_rows_that_a_seed_repeats(top_k):
    flat = support.make_model(with_weights({"lm_head": np.zeros((320, 32), np.float32)}), count=2)

    def rows(seed):
        groups = common.generate(flat, [QUESTION] * 2, Sampling(8, top_k=top_k, seed=seed), samples=8)
        return [reply.tokens for group in groups for reply in group]

    first = rows(seed=0)
    assert len({row[0] for row in first}) >= 13  # of 16 draws from 265
    assert len(set(map(tuple, first))) == 16
    assert all(len(set(row)) > len(row) / 2 and max(row) < 265 for row in first)
    assert rows(seed=0) == first
    assert not any(row in first for row in rows(seed=1))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.6, 50, 1), (2, 5, 1), (1, 1, 1), (1, 10_000, 1), (1, 0, 0.6), (2, 8, 0.7), (1, 0, 0), (1e-4, 0, 1)],
)
def test_tokens_are_drawn_as_often_as_they_should_be(temperature, top_k, top_p):
    model, draws = support.make_model(with_weights({"lm_head": 4 * CHECKPOINT.weights["lm_head"]})), 2048
    scores = full_pass(model, QUESTION)[-1]
    ranked = np.argsort(-scores)[: top_k or None]
    odds = np.exp((scores[ranked] - scores.max()) / temperature)
    kept = np.searchsorted(np.cumsum(odds / odds.sum()), top_p) + 1  # the fewest that reach top_p
    expected = np.zeros(265)
    expected[ranked[:kept]] = draws * odds[:kept] / odds[:kept].sum()

    (replies,) = common.generate(model, [QUESTION], Sampling(1, temperature, top_k, top_p), samples=draws)
    inputs = (np.tile(np.float32(row), (draws, 1)) for row in (scores, [temperature, top_k, top_p]))
    on_accelerators = jax.jit(common.sample)(*inputs, np.random.default_rng(0).random(draws, np.float32))
    for tokens in ([token for reply in replies for token in reply.tokens], on_accelerators):
        counts = np.bincount(tokens, minlength=265)
        assert counts.sum() == draws
        assert not counts[expected == 0].any()
        assert counts[expected > 12].all()
        # By Kolmogorov's bound, a right sampler strays this far less than once in a thousand seeds.
        assert np.abs(np.cumsum((counts - expected)[ranked])).max() < 2 * np.sqrt(draws)


@pytest.mark.parametrize("sample", [common.sample, common._sample_on_cpu])
@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(50, 1, 50), (70, 1, 70), (0, 0.3, 29), (50, 0.5, 25)])
def test_top_k_and_top_p_take_logits_of_any_size(sample, top_k, top_p, kept):
    scores = np.tile(np.float32([*(-300 - 1e-3 * np.arange(99)), -1e30]), (500, 1))
    settings = np.tile(np.float32([1, top_k, top_p]), (500, 1))
    tokens = jax.jit(sample)(scores, settings, np.linspace(0, 1, 500, endpoint=False, dtype=np.float32))
    assert set(tokens.tolist()) == set(range(kept))


SETTINGS = [(0, 50, 1), (1, 50, 1), (1, 0, 1), (2, 100, 0.9), (0.6, 5, 0.8)]


@pytest.mark.parametrize("sample", [common.sample, common._sample_on_cpu])
def test_a_rows_token_does_not_depend_on_its_neighbours_settings(sample):
    rng, draw = np.random.default_rng(0), jax.jit(sample)
    scores, noise = np.float32(rng.integers(0, 8, (40, 300))), rng.random(40, np.float32)  # with ties
    mixed = draw(scores, np.float32(SETTINGS * 8), noise)
    for at, settings in enumerate(SETTINGS):
        assert draw(scores, np.float32([settings] * 40), noise)[at::5].tolist() == mixed[at::5].tolist()


def test_a_reply_depends_on_neither_the_batch_nor_the_devices_nor_the_burst(model):
    prompts, sampling = [random_tokens(length) for length in (3, 12, 1, 7, 9)], Sampling(20, top_k=50, seed=3)
    together = common.generate(model, prompts, sampling)
    assert common.generate(support.make_model(CHECKPOINT, count=8), prompts, sampling) == together
    for index, prompt in enumerate(prompts):
        assert [in_bursts(model, prompt, sampling, 4, index)] == together[index]


def test_a_cache_that_grows_gives_the_replies_of_one_that_does_not(model):
    """A batch's grows on a CPU, here twice. A single row's has its full size from the start."""
    prompts, sampling = [random_tokens(length) for length in (5, 30)], Sampling(110, temperature=0)
    for prompt, together in zip(prompts, common.generate(model, prompts, sampling), strict=True):
        assert len(together[0].tokens) == 110
        assert [together] == common.generate(model, [prompt], sampling)


def test_a_failure_in_one_batch_stops_the_other(model, monkeypatch):
    """Ctrl-C takes the same path."""
    started, bursts = threading.Event(), []

    def advance(model, cache, rows, steps):
        if rows[0].prompt == QUESTION:
            started.wait(60)
            raise common.UserError("the first batch")
        bursts.append(steps)
        started.set()
        time.sleep(0.01)
        for row in rows:
            row.done = len(bursts) == 2000
        return cache

    monkeypatch.setattr(common, "advance", advance)
    with pytest.raises(common.UserError, match="the first batch"):
        common.generate(model, [QUESTION, QUESTION[1:]], Sampling(), samples=64)
    assert 0 < len(bursts) < 2000


def test_many_lengths_and_settings_compile_few_programs(model):
    assert all(length <= common.bucket(length) <= max(32, 2 * length) for length in range(1, 8193))
    assert len({common.bucket(length) for length in range(1, 8193)}) <= 14

    programs = (common.prefill, common.widen, common.decode)
    before = [program._cache_size() for program in programs]
    for length in range(1, 17):
        prompts = [random_tokens(length, seed) for seed in range(5 + length % 4)]
        common.generate(model, prompts, Sampling(length, length % 3 / 2, length % 5, 1 - length / 20, seed=length))
    assert all(program._cache_size() - size <= 1 for program, size in zip(programs, before, strict=True))


@pytest.mark.parametrize("end", ENDS)
def test_a_reply_stops_at_an_end_token_and_keeps_it(end):
    model = scripted([SPECIAL.assistant_start, *b"Hi", end, *b"no"])
    assert common.generate(model, [QUESTION], Sampling(40, temperature=0)) == [[Reply([*b"Hi", end], [True] * 3)]]


# ---- The calculator


@pytest.mark.parametrize(("expression", "result"), [("6*7", "42"), ("9/7", "1.2857142857142858"), ("1/0", None)])
@pytest.mark.parametrize("burst", [4, 16])
def test_a_result_is_forced_into_the_stream_and_the_model_reads_it(expression, result, burst):
    model = scripted([SPECIAL.assistant_start, *call(expression)])
    reply = in_bursts(model, QUESTION, Sampling(40, temperature=0), burst)
    forced = output(result) if result else []
    assert reply.tokens[: 5 + len(forced)] == call(expression) + forced
    assert reply.sampled == [True] * 5 + [False] * len(forced) + [True] * (35 - len(forced))
    assert_greedy(model, QUESTION, reply)


def test_rows_of_one_batch_call_the_calculator_at_their_own_times():
    model = scripted([*b"abc", *call("6*7")])
    prompts = [[*random_tokens(length), last] for length, last in zip((139, 3, 50, 8), b"acbz", strict=True)]
    replies = [reply for (reply,) in common.generate(model, prompts, Sampling(40, temperature=0))]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, prompt, reply)
    for opening, reply in zip((b"bc", b"", b"c"), replies, strict=False):
        assert reply.tokens[: len(opening) + 9] == [*opening, *call("6*7"), *output("42")]


def test_the_token_limit_can_cut_a_result():
    model = scripted([SPECIAL.assistant_start, *call("6*7")])
    ((reply,),) = common.generate(model, [QUESTION * 3], Sampling(7, temperature=0))
    assert reply == Reply(call("6*7") + output("42")[:2], [True] * 5 + [False] * 2)


def test_an_end_marker_with_no_start_calls_nothing():
    model = scripted([SPECIAL.assistant_start, *b"6*7", SPECIAL.python_end, SPECIAL.assistant_end])
    ((reply,),) = common.generate(model, [QUESTION], Sampling(40, temperature=0))
    assert reply == Reply([*b"6*7", SPECIAL.python_end, SPECIAL.assistant_end], [True] * 5)


RESULTS = {
    "2+3*4": "14",
    " (2 + 3) * -4 ": "-20",
    "+7//2": "3",
    "-7//2": "-4",
    "7/2": "3.5",
    "48/2": "24",
    "100.0*10": "1000",
    ".5*3": "1.5",
    "0.1+0.2": "0.30000000000000004",
    "0*-1.5": "0",
    "1,200+1,000,000": "1001200",
    "123456789*987654321*1000": "121932631112635269000",
    "'profile'.count('i')": "1",
    "'a,b'.count(',')": "1",
    '"strawberry".count("r")': "3",
}
REFUSED = [
    *("", "1/0", "1//0", "9**9**9", "7%2", "1<<9", "~1", "1<2", "1 2", "2+", "1e999", "1j", "True+1", "x", "1\0"),
    *("'a'", "'a'*9", "[1]*9", "abs(-1)", "print(1)", "'a'.upper()", "'a'.count(1)", "'a'.count", "(lambda: 1)()"),
    *("(" * 240 + "1" + ")" * 240, "(" * 10**5 + "1" + ")" * 10**5, "-" * 10**5 + "1", "9*" * 10**5 + "9"),
]


@pytest.mark.parametrize("expression", RESULTS)
def test_the_calculator_prints_as_python_does(expression):
    assert common.calculate(expression) == RESULTS[expression]


@pytest.mark.parametrize("expression", REFUSED, ids=lambda text: f"{text[:16]!r}-{len(text)}")
def test_the_calculator_refuses_everything_else(expression):
    assert common.calculate(expression) is None


def test_the_calculator_works_in_the_threads_that_generate(monkeypatch):
    """The server and a CPU's batches call it there, where a time limit that rests on signals would fail."""
    threads, calculate = set(), common.calculate
    monkeypatch.setattr(common, "calculate", lambda text: threads.add(threading.current_thread()) or calculate(text))
    model = scripted([SPECIAL.assistant_start, *call("6*7")])
    groups = common.generate(model, [QUESTION] * 2, Sampling(9, temperature=0), samples=64)
    assert threads and threading.main_thread() not in threads
    assert {tuple(reply.tokens) for replies in groups for reply in replies} == {(*call("6*7"), *output("42"))}


# ---- What RL trains on

ROLLOUTS = (8, 48)


def rollout_batch(model, groups):
    return common.make_batch(model.devices, rl.training_rows([rl.Group(*group) for group in groups], []), ROLLOUTS)


def train_on(model, batch):
    params = common.make_state(CONFIG, model.devices, with_weights(common.named(jax.device_get(model.params)))).params
    return jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2))(CONFIG, model.devices, 2, params, batch)


def said(text):
    return Reply([*text.encode(), SPECIAL.assistant_end], [True] * (len(text) + 1))


WITH_CALL = Reply([*call("6*7"), *output("42"), *said("42").tokens], [True] * 5 + [False] * 4 + [True] * 3)


def test_a_rollout_trains_the_call_and_the_end_token_but_not_the_result(model):
    batch = jax.device_get(rollout_batch(model, [(QUESTION, [WITH_CALL, said("41")], [1.0, 0.0])]))
    trained = batch.targets[0] >= 0
    assert (
        TOKENIZER.decode(batch.targets[0][trained].tolist()) == "<|python_start|>6*7<|python_end|>42<|assistant_end|>"
    )
    assert batch.inputs[0, : len(QUESTION) + 11].tolist() == QUESTION + WITH_CALL.tokens[:-1]
    assert batch.weights[0].tolist() == (0.5 * trained).tolist()


def test_equal_rewards_give_no_gradient(model):
    replies = [WITH_CALL, said("41"), said("no")]
    _, gradients = train_on(
        model, rollout_batch(model, [(QUESTION, replies, [0.1] * 3), (QUESTION, replies, [1.0] * 3)])
    )
    assert not any(np.any(gradient) for gradient in jax.tree.leaves(jax.device_get(gradients)))


def test_rl_follows_the_policy_gradient(model):
    unfinished = Reply(random_tokens(20), [True] * 20)
    groups = [
        (QUESTION, [WITH_CALL, said("41"), unfinished], [1.0, 0.0, 0.25]),
        (random_tokens(5), [said("yes"), said("")], [0.0, 1.0]),
        (random_tokens(7), [said("same"), said("alike")], [1.0, 1.0]),
    ]
    tokens, choices = np.zeros(ROLLOUTS, np.int32), []
    samples = [
        (p, *pair, np.mean(rewards)) for p, replies, rewards in groups for pair in zip(replies, rewards, strict=True)
    ]
    for row, (prompt, reply, reward, baseline) in enumerate(samples):
        tokens[row, : len(prompt + reply.tokens)] = prompt + reply.tokens
        choices += [
            (row, len(prompt) + at - 1, reply.tokens[at], reward - baseline) for at in np.flatnonzero(reply.sampled)
        ]
    rows, positions, chosen, advantages = map(np.array, zip(*choices, strict=True))

    def objective(params):
        log_probabilities = jax.nn.log_softmax(run(model.devices, params, tokens)[0])
        return jnp.mean(advantages * log_probabilities[rows, positions, chosen])

    ascent = common.named(jax.device_get(jax.jit(jax.grad(objective))(jax.device_get(model.params))))
    _, gradients = train_on(model, rollout_batch(model, groups))
    del gradients["backout_lambda"]  # at depth 2 it only scales what is then normalised, so this is rounding
    for name, gradient in common.named(jax.device_get(gradients)).items():
        assert np.linalg.norm(gradient + ascent[name]) < 1e-4 * np.linalg.norm(ascent[name]), name


def test_rl_trains_on_the_log_probabilities_of_the_model_that_sampled(monkeypatch):
    model, seen, sample = scripted([SPECIAL.assistant_start, *call("6*7")]), [], common._sample_on_cpu

    def spy(scores, *rest):
        jax.debug.callback(lambda scores: seen.append(np.float64(scores[0])), scores)
        return sample(scores, *rest)

    monkeypatch.setattr(common, "_sample_on_cpu", spy)
    # No other test uses this burst, so the spy is compiled in here and nowhere else.
    reply = in_bursts(model, QUESTION, Sampling(20, top_k=50), 5)
    jax.effects_barrier()
    assert reply.tokens[:9] == call("6*7") + output("42")
    when_sampled = log_softmax(np.array(seen))[range(len(seen)), reply.tokens][reply.sampled]

    batch = rollout_batch(model, [(QUESTION, [reply, said("no")], [1.0, 0.0])])
    trained, when_trained = np.asarray(batch.targets) >= 0, []
    for position in np.flatnonzero(trained[0]):
        only_here = np.zeros(ROLLOUTS, np.float32)
        only_here[0, position] = trained.sum()
        measured, _ = train_on(model, batch._replace(weights=common.split_rows(model.devices, only_here)[0]))
        when_trained.append(-float(measured["loss"]))
    np.testing.assert_allclose(when_trained, when_sampled, atol=1e-4)
