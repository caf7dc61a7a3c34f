"""Train a chat model on rewards: sample several replies to each question, and move towards the better ones.

This is on-policy REINFORCE with each question's mean reward as the baseline. Every step samples from the weights that
it updates, so it needs no importance ratio, no clipping and no reference model. Nothing in that holds the model to what
it knew, so --keep adds some conversations to each step, which are trained as in SFT.

    python rl.py --from runs/gpu/sft --out runs/gpu/rl
    python rl.py --from runs/demo/sft --out runs/mine/rl --data questions.jsonl --keep identity spelling
    python rl.py --from runs/demo/sft --out runs/mine/rl --data prompts.jsonl --reward my_rewards.py:short
"""

import copy
import itertools
import math
import runpy
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import common
from common import (
    Conversation,
    Conversations,
    Example,
    Reply,
    Tokenizer,
    Tokens,
    UserError,
    at_least,
    log,
    parse_source,
)

Judge = Callable[[Tokenizer, Conversation, Tokens], float]  # gives the reward for a reply's tokens


def reward(problem: Conversation, reply: str) -> float:
    """How good a reply is. For something else, change this or give --reward. pass@k counts rewards of 1 or more."""
    if problem.task and (own_rule := common.load_tool("tasks").REWARDS.get(problem.task)):
        return float(own_rule(reply, problem._asdict()))
    return float(common.is_correct(reply, problem.answer))


def judge_by_answer(tokenizer: Tokenizer, problem: Conversation, tokens: Tokens) -> float:
    """A reply that was cut off earns nothing, or it would learn not to stop."""
    return reward(problem, tokenizer.spoken(tokens)) if tokens[-1] in tokenizer.special.ends else 0.0


class Group(NamedTuple):
    """The replies that were sampled to one prompt."""

    prompt: Tokens
    replies: list[Reply]
    rewards: list[float]


def roll_out(
    model: common.Model, judge: Judge, problems: Conversations, sampling: common.Sampling, samples: int
) -> list[Group]:
    """Sample, and score."""
    prompts = [model.tokenizer.prompt(problem.messages[:-1]) for problem in problems]
    sampled = common.generate(model, prompts, sampling, samples)
    return [
        Group(prompt, replies, [judge(model.tokenizer, problem, reply.tokens) for reply in replies])
        for problem, prompt, replies in zip(problems, prompts, sampled, strict=True)
    ]


def training_rows(groups: list[Group], replayed: list[Example]) -> list[common.Row]:
    """A row for each reply, whose advantage weighs the tokens that the model chose; and one for each that is replayed.

    Those are so weighed that on average one counts as much as a reply does, however much longer or shorter it is.
    """
    examples = []
    for prompt, replies, rewards in groups:
        gains = np.subtract(rewards, rewards[0])  # so that equal rewards give exactly zero, whatever the rounding
        for (tokens, sampled), advantage in zip(replies, gains - gains.mean(), strict=True):
            examples.append(Example(np.array(prompt + tokens), np.array([False] * len(prompt) + sampled), advantage))
    if replayed:
        reply_length, replayed_length = (np.mean([x.trained.sum() for x in part]) for part in (examples, replayed))
        examples += [example._replace(weight=reply_length / replayed_length) for example in replayed]
    return [[example] for example in examples]


def health(groups: list[Group], special: common.Special) -> dict[str, Any]:
    """The mean reward, the share of replies that hit the limit, and the share of questions that teach nothing."""
    return {
        "reward": np.mean([group.rewards for group in groups]),
        "cut_off": np.mean([reply.tokens[-1] not in special.ends for group in groups for reply in group.replies]),
        "all_alike": np.mean([len(set(group.rewards)) == 1 for group in groups]),
    }


@common.stage
def main(argv: Sequence[str]) -> None:
    args = parse_args(argv)
    judge, reward_digest = _load_reward(args.reward) if args.reward else (judge_by_answer, "")
    reading = common.Reading(args.fields, args.skip_bad, prompts_only=bool(args.reward))
    keep_sources = [text for text in args.keep if text != "taught"]
    keep_val_sources, keep_reading = list[str](), reading._replace(prompts_only=False)
    if args.download_only:
        common.fetch_sources(keep_sources, keep_reading)
    parent, recipe = common.open_inputs(args, reading)
    config, tokenizer, base = parent[:3]
    taught = parent.run.get("taught")
    if taught and "taught" in args.keep:
        keep_sources, keep_val_sources, keep_reading = _as_taught(keep_sources, taught)
    if keep_sources:
        recipe["the data"] += f", keeping {common.fetch_sources(keep_sources)}"
    devices = common.training_devices(args, config.head_dim)
    sampling = common.Sampling(args.max_new_tokens, args.temperature, args.top_k)
    rates = common.given_rates(args, common.gentle_rates(parent))
    peak = common.tuning_peak(args.init_lr_frac, base.total_batch_size)

    with common.Run(args, "rl", parent, recipe, code=reward_digest) as run:
        train, val = common.load_mixture(args.data, args.val_data, tokenizer, args.seed + 2, reading)
        keep: Conversations = []
        if keep_sources:  # neither part trains on what the other holds out
            keep, keep_val = common.load_mixture(keep_sources, keep_val_sources, tokenizer, args.seed + 3, keep_reading)
            (train, _), (keep, _) = common.keep_apart(train, keep_val), common.keep_apart(keep, val)
        train = _fitting(train, parent, "training")
        val = _fitting(common.shuffled(val, seed=0)[: args.eval_examples], parent, "held-out")
        steps = args.num_iterations or math.ceil(args.num_epochs * len(train) / args.examples_per_step)
        layout, lengths, replays = _shape(args, parent, devices, train, keep, steps)
        compiled = common.in_background(
            common.compile_train_step, config, devices, rates, layout, metrics=True, lengths=lengths
        )
        kept = []
        if keep:
            kept = common.render_all(keep, tokenizer, layout.length, "--keep")
            kept_val = [[x] for x in common.render_all(keep_val, tokenizer, layout.length, "held-out --keep")]

        def evaluate(model: common.Model) -> dict[str, float]:
            rewards = np.array([group.rewards for group in roll_out(model, judge, val, sampling, args.eval_samples)])
            found = common.pass_rates((rewards >= 1).tolist())
            if args.reward:
                found["val_reward"] = rewards.mean()
            if keep:
                found["keep_bpb"] = common.bits_per_byte(model, kept_val, layout)
            return found

        state = run.start(parent, devices, layout, steps, rates, taught=taught)
        if run.step == 0:
            run.note(**evaluate(run.model(state)))
        train_step = compiled()
        silent = 0  # steps in a row in which no reply was better than another
        for step in run.steps():
            if run.due(args.eval_every):
                run.note(**evaluate(run.model(state)))
            problems = common.draw(train, args.examples_per_step, step, args.seed)
            seeded = sampling._replace(seed=(args.seed, step))
            groups = roll_out(run.model(state, on_policy=True), judge, problems, seeded, args.num_samples)
            rows = training_rows(groups, common.draw(kept, replays, step, args.seed))
            batch = common.make_batch(devices, rows, layout.shape)
            state, metrics = train_step(state, batch, common.Schedule(peak * (1 - step / run.length)))
            signs = health(groups, tokenizer.special)
            silent = silent + 1 if signs["all_alike"] == 1 else 0
            if silent and silent % min(5, steps) == 0:
                log(
                    f"warning: no signal for {silent} steps: each question's replies all scored alike (mean reward "
                    f"{signs['reward']:.2f}, {signs['cut_off']:.0%} cut off), so the rewards teach nothing"
                )
            run.record(state, metrics, **signs)
        model = run.model(state)
        run.note(**evaluate(model), **common.samples(model, val))


# ---- The rows of a step


def _fitting(problems: Conversations, parent: common.Checkpoint, name: str) -> Conversations:
    """The problems whose prompts fit the model's context."""
    context = parent.config.context
    kept = [problem for problem in problems if len(parent.tokenizer.prompt(problem.messages[:-1])) <= context]
    if len(kept) < len(problems):
        log(f"{name}: {len(problems) - len(kept):,} of {len(problems):,} questions pass the context, and are left out")
    if not kept:
        raise UserError(f"no {name} question fits the model's context of {context} tokens")
    return kept


def _shape(
    args: Namespace,
    parent: common.Checkpoint,
    devices: common.Devices,
    train: Conversations,
    keep: Conversations,
    steps: int,
) -> tuple[common.Layout, common.Ints, int]:
    """The batch's layout, the lengths that its rows are cut to, and how many of them are replayed.

    A row has room for a whole reply after any question, and after nine in ten of the replayed first prompts.
    """
    config, tokenizer = parent[:2]
    prompts = [len(tokenizer.prompt(problem.messages[:-1])) for problem in train]
    openings = [min(tokenizer.render(row.messages).trained.argmax(), config.context) for row in keep]
    length = max(*prompts, int(np.quantile(openings or 0, 0.9, method="higher"))) + args.max_new_tokens - 1
    length = common.round_up(length, 16 if devices.on_cpu else 128)
    replies = args.examples_per_step * args.num_samples
    replays = math.ceil(replies / 4) if args.keep_rows is None else args.keep_rows
    replays = replays if keep else 0
    rows = replies + common.round_up(replays, devices.count * (args.device_batch_size or 1))  # some may be empty
    flags = "--examples-per-step x --num-samples" + (", with --keep's rows," if replays else "")
    layout = common.make_layout(devices, rows, length, args.device_batch_size, flags, config)
    # A guess, on which only speed depends: replies use half their limit, and a quarter of them have an advantage.
    typical = [length + args.max_new_tokens // 2 for length in prompts]
    return layout, common.choose_lengths(config, devices, length, typical, steps * replies / 4), replays


def _as_taught(sources: list[str], taught: dict) -> tuple[list[str], list[str], common.Reading]:
    """For --keep taught: a name counts only if the parent was taught it, and the parent's files join those given."""
    names = {parse_source(text).name for text in taught["data"]}
    sources = [text for text in sources if (source := parse_source(text)).name in names or not common.is_named(source)]
    files = [text for text in taught["data"] if not common.is_named(parse_source(text))]
    return (
        list(dict.fromkeys(sources + files)),
        taught["val_data"] if files else [],
        common.Reading(taught["fields"], taught["skip_bad"]),
    )


# ---- A reward of the user's


class Said(NamedTuple):
    """A reply, as a user's reward sees it."""

    text: str  # without the calculator's calls and results
    calls: list[tuple[str, str | None]]  # each expression and its result, or None if it had none
    ended: bool  # by itself, and not at --max-new-tokens


def judge_by_function(function: Callable, tokenizer: Tokenizer, problem: Conversation, tokens: Tokens) -> float:
    special, question = tokenizer.special, problem.messages[-2]["content"]
    marks = itertools.pairwise(at for at, token in enumerate(tokens) if token in tokenizer.names)
    spans = [
        tokens[a + 1 : b] for a, b in marks if (tokens[a], tokens[b]) == (special.python_start, special.python_end)
    ]
    calls = [(call, common.calculate(call)) for call in map(tokenizer.decode, spans)]
    row = copy.deepcopy(problem.row) or {"question": question, "answer": problem.answer}  # no edit outlives the call
    where = problem.where or f"the question {question[:60]!r}"
    try:
        value = function(row, Said(tokenizer.spoken(tokens), calls, tokens[-1] in special.ends))
    except Exception as error:
        raise UserError(f"{where}: --reward raised {_describe(error)}; saved steps are kept") from None
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(value):  # which takes any kind of number, and no text
            return float(value)
    shown = "too large" if isinstance(value, int) else f"{value!r:.60}"
    raise UserError(f"{where}: the reward is {shown}, and not a finite number; saved steps are kept")


def _load_reward(name: str) -> tuple[Judge, str]:
    """The judge, and the digest of its file."""
    file, _, function = name.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise UserError(f"--reward takes FILE:FUNCTION, such as rewards.py:short; there is no file {file or name!r}")
    try:
        found = runpy.run_path(str(path)).get(function)
    except Exception as error:
        raise UserError(f"--reward: {path} raised {_describe(error)}") from None
    if not callable(found):
        raise UserError(f"--reward: {path} has no function called {function!r}")
    return partial(judge_by_function, found), common.fingerprint_files([path])


def _describe(error: Exception) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(last.filename).name}, line {last.lineno})"


def parse_args(argv: Sequence[str]) -> Namespace:
    parser, count = common.tuning_parser(__doc__, "gsm8k", eval_every=60), at_least(1)
    parser.flag("--init-lr-frac", at_least(0, float), 0.05, "multiplies every learning rate")
    parser.flag("--examples-per-step", count, 16, "questions in a step")
    parser.flag("--num-samples", at_least(2), 16, "replies to each question")
    parser.flag("--max-new-tokens", count, 256, "the longest reply")
    parser.flag("--temperature", at_least(0.01, float), 1.0, "of sampling; the gradient is exact only at 1")
    parser.flag("--top-k", at_least(0), 50, "sample among this many tokens; 0 for all")
    parser.flag("--num-epochs", count, 1, "passes over the questions, unless --num-iterations is given")
    parser.flag("--eval-examples", count, 400, "held-out questions for pass@k")
    parser.flag("--eval-samples", count, 8, "replies to each of them")
    about = "conversations to replay, so that they are not forgotten; `taught` stands for the files that SFT read"
    parser.flag("--keep", str, [], about, nargs="+", metavar="SRC", recipe=False)  # their contents count, as data
    about = "rows of them in a step; 0 only reports their held-out loss (default: a quarter of the replies)"
    parser.flag("--keep-rows", at_least(0), None, about)
    about = (
        "a function of (row, reply) that gives any number, weighed against --keep as from 0 to 1; rows need no answer"
    )
    parser.flag("--reward", str, None, about, metavar="FILE:FUNCTION")
    args = common.with_data(parser.parse_args(argv), "gsm8k", "gsm8k:test")
    if args.keep_rows and not args.keep:
        parser.error("--keep-rows goes with --keep")
    return args


if __name__ == "__main__":
    common.run_script(main)
