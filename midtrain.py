"""Teach a base model the chat format, multiple choice and the calculator, on many conversations packed into rows.

python midtrain.py --from runs/gpu/base --out runs/gpu/mid
python midtrain.py --from runs/gpu/base --out runs/mine/mid --data chats.jsonl:x2 gsm8k identity:500
"""

import argparse
import math
from collections.abc import Sequence

import common

MIXTURE = "smoltalk mmlu:x3 gsm8k:x4 spelling:100000 counting:50000 arithmetic:20000 stories:5000 identity:2000"
VALIDATION = "smoltalk:test mmlu:test:5200 gsm8k:test:420"


def schedule(step: int, steps: int, peak: float) -> common.Schedule:
    """Level for the first half, then down to nothing."""
    return common.Schedule(peak * min(1.0, 2 * (1 - step / steps)), momentum=0.85 + 0.1 * min(1.0, step / 300))


def pack(examples: list[common.Example], context: int, seed: int) -> list[common.Row]:
    """Whole conversations, shuffled and then fitted into rows. What is left of a row is padding."""
    rows = list(common.best_fit(common.shuffled(examples, seed), context + 1, crop=False))
    # Best fit takes the long ones first, so the first rows would be no fair sample to validate on.
    return common.shuffled(rows, seed)


@common.stage
def main(argv: Sequence[str]) -> None:
    args = parse_args(argv)
    reading = common.Reading(args.fields, args.skip_bad)
    parent, recipe = common.open_inputs(args, reading, moments=True)
    config, tokenizer, base = parent[:3]
    devices = common.training_devices(args, config.head_dim)
    tokens = args.total_batch_size or base.total_batch_size
    layout = common.packed_layout(args, config, devices, tokens)
    rates, peak = common.given_rates(args, base.rates), common.tuning_peak(args.init_lr_frac, tokens)

    with common.Run(args, "midtrain", parent, recipe) as run:
        compiled = common.in_background(common.compile_train_step, config, devices, rates, layout, metrics=True)
        train, val = common.load_mixture(args.data, args.val_data, tokenizer, args.seed, reading)
        rows = pack(common.render_all(train, tokenizer, config.context, "training"), config.context, args.seed)
        val_rows = pack(common.render_all(val, tokenizer, config.context, "validation"), config.context, seed=0)
        val_tokens = args.eval_tokens or common.default_eval_tokens(config.context)
        del val_rows[math.ceil(val_tokens / config.context) :]
        epoch = len(rows) / layout.rows  # in steps
        # A few conversations need many passes, and many need few.
        steps = args.num_iterations or math.ceil(max(100, 3 * epoch) if args.fit_data else epoch)
        common.log(f"data: {len(rows):,} rows; {steps / epoch:.2f} epochs")

        state = run.start(parent, devices, layout, steps, rates, taught=vars(args) | recipe)
        if run.step == 0 < args.eval_every:
            run.note(val_bpb=common.bits_per_byte(run.model(state), val_rows, layout))
        train_step = compiled()
        for step in run.steps():
            if run.due(common.eval_interval(args, steps, may_overfit=steps > 2 * epoch)):
                run.note(val_bpb=common.bits_per_byte(run.model(state), val_rows, layout))
            batch = common.make_batch(devices, common.draw(rows, layout.rows, step, args.seed), layout.shape)
            state, metrics = train_step(state, batch, schedule(step, run.length, peak))
            run.record(state, metrics)
        model = run.model(state)
        run.note(val_bpb=common.bits_per_byte(model, val_rows, layout), **common.samples(model, val))


def parse_args(argv: Sequence[str]) -> argparse.Namespace:
    parser = common.tuning_parser(__doc__, MIXTURE, eval_every=200)
    parser.flag("--init-lr-frac", common.at_least(0, float), 0.8, "multiplies every learning rate")
    parser.flag("--total-batch-size", common.at_least(1), None, "tokens in a step (default: as in pretraining)")
    about = "three epochs and 100 steps at least, or else one epoch (default: if --data has a file of yours)"
    parser.add_argument("--fit-data", action=argparse.BooleanOptionalAction, help=about)
    return common.with_data(parser.parse_args(argv), MIXTURE, VALIDATION)


if __name__ == "__main__":
    common.run_script(main)
