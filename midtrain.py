"""Teach a base model the chat format, multiple choice and the calculator, on many conversations packed into rows.

python midtrain.py --from runs/gpu/base --out runs/gpu/mid
python midtrain.py --from runs/gpu/base --out runs/mine/mid --data chats.jsonl:x2 gsm8k identity:500
"""

import argparse
import math
from collections.abc import Sequence

import common
from common import log

_MIXTURE = (
    *("smoltalk", "mmlu:x3", "gsm8k:x4"),
    *("spelling:100000", "counting:50000", "arithmetic:20000", "stories:5000", "identity:2000"),
)
_VALIDATION = ("smoltalk:test", "mmlu:test:5200", "gsm8k:test:420")


def _schedule(step: int, steps: int, peak: float) -> common.Schedule:
    """Level for the first half, then down to nothing."""
    return common.Schedule(peak * min(1.0, 2 * (1 - step / steps)), momentum=0.85 + 0.1 * min(1.0, step / 300))


def _pack(examples: list[common.Example], context: int, seed: int) -> list[common.Row]:
    """Whole conversations, shuffled and then fitted into rows. What is left of a row is padding."""
    rows = list(common.best_fit(common.shuffled(examples, seed), context + 1, crop=False))
    # Best fit takes the long ones first, so the first rows would be no fair sample to validate on.
    return common.shuffled(rows, seed)


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    sources, val_sources = args.data or _MIXTURE, args.val_data or (() if args.data else _VALIDATION)
    parent, data = common.open_inputs(args, sources, val_sources, moments=True)
    config, tokenizer, base = parent.config, parent.tokenizer, parent.base
    devices = common.training_devices(args, config.head_dim)
    tokens = args.total_batch_size or base.total_batch_size
    if tokens % config.context:
        raise common.UserError(
            f"--total-batch-size {tokens} must be a multiple of the context length, {config.context}"
        )
    layout = common.make_layout(
        devices, tokens // config.context, config.context, args.device_batch_size, "--total-batch-size", config
    )
    rates, peak = base.rates.with_flags(args), common.tuning_peak(args, tokens)

    with common.Run(args, "midtrain", parent, data) as run:
        train, val = common.load_mixture(sources, val_sources, tokenizer, args.seed, args.fields)
        rows = _pack(common.render_all(train, tokenizer, config.context, "training"), config.context, args.seed)
        val_rows = _pack(common.render_all(val, tokenizer, config.context, "validation"), config.context, seed=0)
        val_tokens = args.eval_tokens or common.default_eval_tokens(config.context)
        val_rows = val_rows[: math.ceil(val_tokens / config.context)]
        epoch = len(rows) / layout.rows  # in steps
        steps = common.steps_to_fit(epoch, epochs=3) if args.fit_data else math.ceil(epoch)
        steps = run.length(args.num_iterations or steps)
        log(f"data: {len(rows):,} rows; {steps / epoch:.2f} epochs")

        state = run.start(config, tokenizer, base, devices, layout, steps, rates)
        train_step = common.compile_train_step(config, devices, rates, layout, metrics=True)
        for step in run.steps():
            if run.due(min(args.eval_every, math.ceil(0.75 * steps))):  # a short run too shows if it is still learning
                run.note(val_bpb=common.bits_per_byte(run.model(state), val_rows, layout))
            drawn = [rows[index] for index in common.draw(len(rows), layout.rows, step, args.seed)]
            batch = common.make_batch(devices, drawn, layout.shape)
            state, metrics = train_step(state, batch, _schedule(step, steps, peak))
            run.record(state, metrics)
        model = run.model(state)
        run.note(val_bpb=common.bits_per_byte(model, val_rows, layout), samples=common.sample_replies(model, val))


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.tuning_parser(__doc__, _MIXTURE, init_lr_frac=0.8, eval_every=200)
    parser.flag("--total-batch-size", common.at_least(1), None, "tokens in a step (default: as in pretraining)")
    parser.switch("--fit-data", "take as many steps as the data need to be learned, and not one epoch")
    about = "tokens to validate on (default: 5 x the context squared)"
    parser.flag("--eval-tokens", common.at_least(1), None, about, recipe=False)
    return parser.parse_args(argv)


if __name__ == "__main__":
    common.run_script(main)
