"""Train a chat model on rewards: sample several replies to each question, and move towards the better ones.

This is on-policy REINFORCE with each question's mean reward as the baseline. Every step samples from the weights that
it updates, so it needs no importance ratio, no clipping and no reference model. Nothing in that holds the model to what
it knew, so --keep adds some conversations to each step, which are trained as in SFT.

    python rl.py --from runs/gpu/sft --out runs/gpu/rl
    python rl.py --from runs/demo/sft --out runs/mine/rl --data questions.jsonl --keep identity spelling
    python rl.py --from runs/demo/sft --out runs/mine/rl --data prompts.jsonl --reward my_rewards.py:short
"""

import argparse
import contextlib
import copy
import itertools
import math
import runpy
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import common
from common import Conversation, Reply, UserError, log

_RATES = common.Rates(embedding_lr=0.2, unembedding_lr=0.004)
_PATIENCE = 5  # steps with no signal before a warning
_Rollout = tuple[list[int], list[Reply], list[float]]  # a prompt, the replies sampled to it, and their rewards
_Judge = Callable[[Conversation, list[int]], float]  # gives the reward for a reply's tokens


def reward(problem: Conversation, reply: str) -> float:
    """How good a reply is. For something else, change this or give --reward. pass@k counts rewards of 1 or more."""
    return float(common.is_correct(reply, problem.answer))


def _roll_out(
    model: common.Model, judge: _Judge, problems: Sequence[Conversation], sampling: common.Sampling, samples: int
) -> list[_Rollout]:
    prompts = [model.tokenizer.prompt(problem.messages[:-1]) for problem in problems]
    groups = common.generate(model, prompts, sampling, samples)
    return [
        (prompt, replies, [judge(problem, reply.tokens) for reply in replies])
        for problem, prompt, replies in zip(problems, prompts, groups, strict=True)
    ]


def _rollout_rows(prompt: list[int], replies: list[Reply], rewards: list[float]) -> list[common.Row]:
    """A row for each reply. Its advantage weighs the tokens that the model chose, and no others."""
    # Measured from the first reward, so that equal rewards give exactly zero whatever the rounding.
    gains = np.subtract(rewards, rewards[0])
    advantages = gains - gains.mean()
    return [
        [common.Example(np.array(prompt + reply.tokens), np.array([False] * len(prompt) + reply.sampled), advantage)]
        for reply, advantage in zip(replies, advantages, strict=True)
    ]


def _health(rollouts: list[_Rollout], special: common.Special) -> dict[str, float]:
    """The mean reward, the share of replies that hit the limit, and the share of questions that teach nothing."""
    return {
        "reward": float(np.mean([rewards for _, _, rewards in rollouts])),
        "cut_off": float(np.mean([[r.tokens[-1] not in special.ends for r in replies] for _, replies, _ in rollouts])),
        "all_alike": float(np.mean([len(set(rewards)) == 1 for _, _, rewards in rollouts])),
    }


def _fitting(
    problems: list[Conversation], parent: common.Checkpoint, name: str
) -> tuple[list[Conversation], list[int]]:
    """The problems whose prompts fit the model's context, and the lengths of those prompts."""
    lengths = [len(parent.tokenizer.prompt(problem.messages[:-1])) for problem in problems]
    context = parent.config.context
    kept = [problem for problem, length in zip(problems, lengths, strict=True) if length <= context]
    log(f"{name}: {len(kept):,} problems; {len(problems) - len(kept):,} left out as longer than the context")
    if not kept:
        raise UserError(f"no {name} question fits the model's context of {context} tokens")
    return kept, [length for length in lengths if length <= context]


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    sources, val_sources = args.data or ["gsm8k"], args.val_data or (() if args.data else ["gsm8k:test"])
    reward_file, function = _load_reward(args.reward) if args.reward else (None, None)
    if args.keep and args.download_only:
        common.check_sources(args.keep, _keep_fields(args))
    parent, data = common.open_inputs(args, sources, val_sources, sampled=True)
    data += f", keeping {common.fetch_sources(args.keep)}" if args.keep else ""
    config, tokenizer, base = parent.config, parent.tokenizer, parent.base
    devices = common.training_devices(args, config.head_dim)
    sampling = common.Sampling(args.max_new_tokens, args.temperature, args.top_k)
    rates, peak = _RATES.suited_to(config).with_flags(args), common.tuning_peak(args, base.total_batch_size)
    replies = args.examples_per_step * args.num_samples
    judge = _make_judge(function, tokenizer, needs_mark="gsm8k" in (common.parse_source(text).name for text in sources))
    replayed = math.ceil(replies / 4) if args.keep and args.keep_rows is None else args.keep_rows or 0

    def layout_for(length: int) -> common.Layout:
        rows = replies + common.round_up(replayed, devices.count * (args.device_batch_size or 1))  # some may be empty
        flags = "--examples-per-step x --num-samples" + (", with --keep's rows," if replayed else "")
        return common.make_layout(devices, rows, length, args.device_batch_size, flags, config)

    layout_for(config.context)  # refuse a batch that does not divide before the data are read
    with common.Run(args, "rl", parent, data, code=reward_file) as run:
        train, val = common.load_mixture(sources, val_sources, tokenizer, args.seed + 2, args.fields)
        train, prompt_lengths = _fitting(train, parent, "training")
        val, _ = _fitting(common.shuffled(val, seed=0)[: args.eval_examples], parent, "held-out")
        unseen = val if run.rule("keep apart", True, formerly=False) else []
        kept, reach = _load_kept(args, parent, unseen) if args.keep else ([[], []], 0)
        length = max(*prompt_lengths, reach) + args.max_new_tokens - 1
        layout = layout_for(common.round_up(length, 32 if devices.on_cpu else 128))
        keep, keep_val = (_cut(part, layout.length) for part in kept)
        steps = run.length(args.num_iterations or math.ceil(args.num_epochs * len(train) / args.examples_per_step))
        # A guess, on which only speed depends: replies use half their limit, and a quarter of them have an advantage.
        typical = [length + args.max_new_tokens // 2 for length in prompt_lengths]
        lengths = common.choose_lengths(devices, layout, typical, steps * replies / 4)
        if not function:
            _describe_answers(train)
        elif replayed:
            log("note: --keep is weighed for rewards from 0 to 1. Rewards ten times as wide weaken it ten times")

        def evaluate(state: common.State) -> dict[str, float]:
            model = run.model(state)
            rewards = [scores for _, _, scores in _roll_out(model, judge, val, sampling, args.eval_samples)]
            found = common.pass_rates([[score >= 1 for score in scores] for scores in rewards])
            found |= {"val_reward": float(np.mean(rewards))} if function else {}
            return found | ({"keep_bpb": common.bits_per_byte(model, keep_val, layout)} if keep_val else {})

        state = run.start(config, tokenizer, base, devices, layout, steps, rates)
        train_step = common.compile_train_step(config, devices, rates, layout, metrics=True, lengths=lengths)
        if run.step == 0:
            run.note(**{f"initial_{name}": value for name, value in evaluate(state).items()})
        silent = 0  # steps in a row in which no reply was better than another
        for step in run.steps():
            if run.due(args.eval_every):
                run.note(**evaluate(state))
            problems = [train[index] for index in common.draw(len(train), args.examples_per_step, step, args.seed)]
            seeded = sampling._replace(seed=(args.seed, step))
            rollouts = _roll_out(run.model(state, on_policy=True), judge, problems, seeded, args.num_samples)
            rows = [row for rollout in rollouts for row in _rollout_rows(*rollout)]
            rows += [keep[index] for index in common.draw(len(keep), replayed, step, args.seed)]
            batch = common.make_batch(devices, rows, layout.shape)
            state, metrics = train_step(state, batch, common.Schedule(peak * (1 - step / steps)))
            health = _health(rollouts, tokenizer.special)
            silent = silent + 1 if health["all_alike"] == 1 else 0
            if silent and (silent % _PATIENCE == 0 or silent == steps):
                log(
                    f"warning: no signal for {silent} steps: each question's replies all scored alike (mean reward "
                    f"{health['reward']:.2f}, {health['cut_off']:.0%} cut off), so the rewards teach nothing"
                )
            run.record(state, metrics, **health)
        run.note(**evaluate(state), samples=common.sample_replies(run.model(state), val))


# ---- What to keep, and how to judge


def _keep_fields(args: argparse.Namespace) -> common.Fields:
    """What is kept needs its answers, even under --reward."""
    return {role: names for role, names in (args.fields or {}).items() if names or role != "answer"}


def _load_kept(
    args: argparse.Namespace, parent: common.Checkpoint, unseen: list[Conversation]
) -> tuple[list[list[common.Example]], int]:
    """Conversations to replay and held-out ones, and a length within which nine tenths of their first prompts end."""
    train, val = common.load_mixture(args.keep, None, parent.tokenizer, args.seed + 3, _keep_fields(args))
    asked = {str(problem.messages[:-1]) for problem in unseen}
    replayed = [row for row in train if str(row.messages[:-1]) not in asked]
    if not replayed:
        raise UserError("every prompt of --keep is held out for validation, which leaves nothing to replay")
    if len(replayed) < len(train):
        log(f"--keep: {len(train) - len(replayed):,} conversations are left out, as validation asks their questions")
    parts = [
        common.render_all(part, parent.tokenizer, parent.config.context, name)
        for part, name in zip((replayed, val), ("--keep", "held-out --keep"), strict=True)
    ]
    prompts = [[np.argmax(example.trained) for example in part] for part in parts]
    return parts, max(int(np.quantile(lengths, 0.9, method="higher")) for lengths in prompts)


def _cut(examples: list[common.Example], length: int) -> list[common.Row]:
    """One to a row, as the model meets them in chat. Uncut, one long conversation would pad every row of a step."""
    cut = [common.Example(tokens[: length + 1], np.asarray(trained)[: length + 1]) for tokens, trained, _ in examples]
    if longer := sum(len(example.tokens) > length + 1 for example in examples):
        log(f"--keep: {longer:,} of {len(examples):,} are cut to {length} tokens; --max-new-tokens lengthens the rows")
    return [[example] for example in cut if np.any(example.trained)]


def _describe_answers(problems: list[Conversation]) -> None:
    rules = [common.grading_rule(problem.answer) for problem in problems]
    log("answers, by the rule that grades them: " + ", ".join(f"{n:,} {rule}" for rule, n in Counter(rules).items()))
    if "words" in rules:
        log(
            f"warning: only a word-for-word answer matches {rules.count('words'):,} of them, such as "
            f"{problems[rules.index('words')].answer[:60]!r}. Write decimals with a point; for formulas, "
            "pip install math-verify; for anything else, give --reward"
        )


class _Said(NamedTuple):
    """A reply, as a user's reward sees it."""

    text: str  # without the calculator's calls and results
    calls: list[tuple[str, str | None]]  # each expression and its result, or None if it had none
    ended: bool  # by itself, and not at --max-new-tokens


_Reward = Callable[[dict[str, Any], _Said], Any]


def _load_reward(name: str) -> tuple[Path, _Reward]:
    file, _, function = name.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise UserError(f"--reward takes FILE:FUNCTION, such as rewards.py:short; there is no file {file or name!r}")
    try:
        found = runpy.run_path(str(path)).get(function)
    except Exception as error:
        raise UserError(f"--reward: {path} raised {_describe_error(error)}") from None
    if not callable(found):
        raise UserError(f"--reward: {path} has no function called {function!r}")
    return path, found


def _describe_error(error: Exception) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(last.filename).name}, line {last.lineno})"


def _make_judge(function: _Reward | None, tokenizer: common.Tokenizer, needs_mark: bool = False) -> _Judge:
    """`needs_mark` is for GSM8K, whose benchmark counts only a number after ####. RL must not train the mark away."""
    special = tokenizer.special

    def said(tokens: list[int]) -> _Said:
        marks = [at for at, token in enumerate(tokens) if token >= special.bos]
        spans = [
            (a, b)
            for a, b in itertools.pairwise(marks)
            if (tokens[a], tokens[b]) == (special.python_start, special.python_end)
        ]
        calls = [tokenizer.decode(tokens[start + 1 : end]) for start, end in spans]
        return _Said(
            tokenizer.spoken(tokens), [(call, common.calculate(call)) for call in calls], tokens[-1] in special.ends
        )

    def judge(problem: Conversation, tokens: list[int]) -> float:
        question = problem.messages[-2]["content"]
        where = getattr(problem, "where", f"the question {question[:60]!r}")
        if not function:
            text = tokenizer.spoken(tokens)
            if needs_mark and "####" in problem.answer and "#### " not in text:
                return 0.0
            value: Any = reward(problem, text)
        else:
            row = getattr(problem, "row", {"question": question, "answer": problem.answer})
            try:
                value = function(copy.deepcopy(row), said(tokens))  # a copy, so that no edit outlives the call
            except Exception as error:
                raise UserError(f"{where}: --reward raised {_describe_error(error)}; saved steps are kept") from None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(value):  # which takes any kind of number, and no text
                return float(value)
        shown = "too large" if isinstance(value, int) else f"{value!r:.60}"
        raise UserError(f"{where}: the reward is {shown}, and not a finite number; saved steps are kept")

    return judge


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.tuning_parser(__doc__, ["gsm8k"], init_lr_frac=0.05, eval_every=60)
    parser.flag("--examples-per-step", common.at_least(1), 16, "questions in a step")
    parser.flag("--num-samples", common.at_least(2), 16, "replies to each question")
    parser.flag("--max-new-tokens", common.at_least(1), 256, "the longest reply")
    parser.flag("--temperature", common.at_least(0.01, float), 1.0, "of sampling; the gradient is exact only at 1")
    parser.flag("--top-k", common.at_least(0), 50, "sample among this many tokens; 0 for all")
    parser.flag("--num-epochs", common.at_least(1), 1, "passes over the questions, unless --num-iterations is given")
    parser.flag("--eval-examples", common.at_least(1), 400, "held-out questions for pass@k")
    parser.flag("--eval-samples", common.at_least(1), 8, "replies to each of them")
    about = "conversations to replay, so that they are not forgotten"
    parser.flag("--keep", str, None, about, nargs="+", metavar="SRC", recipe=False)  # their contents count, as data
    about = "rows of them in a step; 0 only reports their held-out loss (default: a quarter of the replies)"
    parser.flag("--keep-rows", common.at_least(0), None, about)
    about = "a function of (row, reply) that gives any number; the rows then need no answer"
    parser.flag("--reward", str, None, about, metavar="FILE:FUNCTION")
    args = parser.parse_args(argv)
    if args.keep_rows and not args.keep:
        parser.error("--keep-rows goes with --keep")
    if args.reward:
        args.fields = (args.fields or {}) | {"answer": []}
    return args


if __name__ == "__main__":
    common.run_script(main)
