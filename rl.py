"""Train a chat model on rewards: sample several replies to each question, and move towards the better ones.

This is on-policy REINFORCE with each question's mean reward as the baseline. Every step samples from the weights that
it updates, so it needs no importance ratio, no clipping and no reference model.

    python rl.py --from runs/gpu/sft --out runs/gpu/rl
    python rl.py --from runs/demo/sft --out runs/mine/rl --data questions.jsonl --max-new-tokens 32
"""

import argparse
import math
from collections.abc import Sequence

import numpy as np

import common
from common import Conversation, Reply, UserError, log

_RATES = common.Rates(embedding_lr=0.2, unembedding_lr=0.004)


def reward(problem: Conversation, reply: str) -> float:
    """How good a reply is. To train for something else, change this. pass@k counts rewards of 1 or more."""
    return float(common.is_correct(reply, problem.answer))


def _roll_out(
    model: common.Model, problems: Sequence[Conversation], sampling: common.Sampling, samples: int
) -> list[tuple[list[int], list[Reply], list[float]]]:
    """For each problem: its prompt, the sampled replies, and their rewards."""
    prompts = [model.tokenizer.prompt(problem.messages[:-1]) for problem in problems]
    groups = common.generate(model, prompts, sampling, samples)
    return [
        (prompt, replies, [reward(problem, model.tokenizer.spoken(reply.tokens)) for reply in replies])
        for problem, prompt, replies in zip(problems, prompts, groups, strict=True)
    ]


def _rollout_rows(prompt: list[int], replies: list[Reply], rewards: list[float]) -> list[common.Row]:
    """A row for each reply. Its advantage weighs the tokens that the model chose, and no others."""
    # Measured from the first reward, so that equal rewards give exactly zero whatever the rounding.
    advantages = np.subtract(rewards, rewards[0]) - np.mean(np.subtract(rewards, rewards[0]))
    return [
        [common.Example(np.array(prompt + reply.tokens), np.array([False] * len(prompt) + reply.sampled), advantage)]
        for reply, advantage in zip(replies, advantages, strict=True)
    ]


def _fitting(problems: list[Conversation], parent: common.Checkpoint, name: str) -> tuple[list[Conversation], int]:
    """The problems whose prompts fit the model's context, and the length of the longest."""
    lengths = [len(parent.tokenizer.prompt(problem.messages[:-1])) for problem in problems]
    context = parent.config.context
    kept = [problem for problem, length in zip(problems, lengths, strict=True) if length <= context]
    log(f"{name}: {len(kept):,} problems; {len(problems) - len(kept):,} left out as longer than the context")
    if not kept:
        raise UserError(f"no {name} question fits the model's context of {context} tokens")
    return kept, max(length for length in lengths if length <= context)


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
    return parser.parse_args(argv)


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    sources, val_sources = args.data or ["gsm8k"], args.val_data or (() if args.data else ["gsm8k:test"])
    parent, data = common.open_inputs(args, sources, val_sources, sampled=True)
    config, tokenizer, base = parent.config, parent.tokenizer, parent.base
    devices = common.training_devices(args, config.head_dim)
    sampling = common.Sampling(args.max_new_tokens, args.temperature, args.top_k)
    rates, peak = _RATES.suited_to(config).with_flags(args), common.tuning_peak(args, base.total_batch_size)
    rows = args.examples_per_step * args.num_samples

    def layout_for(length: int) -> common.Layout:
        flags = "--examples-per-step x --num-samples"
        return common.make_layout(devices, rows, length, args.device_batch_size, flags, config)

    layout_for(config.context)  # refuse a batch that does not divide before the data are read
    with common.Run(args, "rl", parent, data) as run:
        train, val = common.load_mixture(sources, val_sources, tokenizer, args.seed + 2, args.fields)
        train, longest = _fitting(train, parent, "training")
        chosen = np.random.default_rng(0).permutation(len(val))[: args.eval_examples]
        val, _ = _fitting([val[index] for index in chosen], parent, "held-out")
        layout = layout_for(common.round_up(longest + args.max_new_tokens - 1, 32 if devices.on_cpu else 128))
        steps = run.length(args.num_iterations or math.ceil(args.num_epochs * len(train) / args.examples_per_step))

        def pass_at_k(state: common.State) -> dict[str, float]:
            rollouts = _roll_out(run.model(state), val, sampling, args.eval_samples)
            return common.pass_rates([[score >= 1 for score in rewards] for _, _, rewards in rollouts])

        state = run.start(config, tokenizer, base, devices, layout, steps)
        train_step = common.compile_train_step(config, devices, rates, layout, metrics=True)
        if run.step == 0:
            run.note(**{f"initial_{name}": rate for name, rate in pass_at_k(state).items()})
        for step in run.steps():
            if run.due(args.eval_every):
                run.note(**pass_at_k(state))
            problems = [train[index] for index in common.draw(len(train), args.examples_per_step, step, args.seed)]
            rollouts = _roll_out(
                run.model(state), problems, sampling._replace(seed=(args.seed, step)), args.num_samples
            )
            batch = common.make_batch(
                devices, [row for rollout in rollouts for row in _rollout_rows(*rollout)], layout.shape
            )
            state, metrics = train_step(state, batch, common.Schedule(peak * (1 - step / steps)))
            run.record(state, metrics, reward=float(np.mean([rewards for _, _, rewards in rollouts])))
        run.note(**pass_at_k(state), samples=common.sample_replies(run.model(state), val))


if __name__ == "__main__":
    common.run_script(main)
