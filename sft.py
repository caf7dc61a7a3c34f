"""Tune a model on a small set of whole conversations, one to a row, as it will meet them in chat.

python sft.py --from runs/gpu/mid --out runs/gpu/sft
python sft.py --from runs/gpu/mid --out runs/mine/sft --data chats.jsonl
"""

import argparse
import math
from collections.abc import Sequence

import common

MIXTURE = (
    "arc-easy arc-challenge gsm8k smoltalk:10000 identity:500 spelling:300 counting:300 arithmetic:300 stories:100"
)
VALIDATION = "smoltalk:test:2000"


@common.stage
def main(argv: Sequence[str]) -> None:
    args = parse_args(argv)
    reading = common.Reading(args.fields, args.skip_bad)
    parent, recipe = common.open_inputs(args, reading)  # --preview and --download-only end here
    config, tokenizer, base = parent[:3]  # `base` is pretraining's batch size and rates
    devices = common.training_devices(args, config.head_dim)
    # New answers are learned only at pretraining's rates. The usual mixture needs just a polish.
    rates = common.given_rates(args, base.rates if args.fit_data else common.gentle_rates(parent))
    peak, rows = common.tuning_peak(args.lr_frac, base.total_batch_size), args.examples_per_step

    with common.Run(args, "sft", parent, recipe) as run:  # a run that has finished before ends here
        # The data are drawn with another seed than in midtraining, so that generated problems are new ones.
        train, val = common.load_mixture(args.data, args.val_data, tokenizer, args.seed + 1, reading)
        examples = common.render_all(train, tokenizer, config.context, "training")
        val_examples = common.render_all(val, tokenizer, config.context, "validation")
        length = min(config.context, common.bucket(max(len(example.tokens) for example in examples + val_examples) - 1))
        layout = common.make_layout(devices, rows, length, args.device_batch_size, "--examples-per-step", config)
        val_count = math.ceil((args.eval_tokens or common.default_eval_tokens(config.context)) / length)
        val_rows = [[example] for example in common.shuffled(val_examples, seed=0)[:val_count]]
        # In steps. A conversation may have two rows, but only one holds its end.
        epoch = sum(example.tokens[-1] == tokenizer.special.assistant_end for example in examples) / rows
        # A few conversations need many passes, and many need few.
        steps = args.num_iterations or math.ceil(args.epochs * epoch if args.epochs else max(100, 2 * epoch))
        lengths = common.choose_lengths(config, devices, length, [len(x.tokens) - 1 for x in examples], steps * rows)
        common.log(f"data: {len(examples):,} rows; {steps / epoch:.2f} epochs")
        lengths = lengths if len(lengths) > 1 else ()  # with nothing to cut, it may be a step that is compiled already
        compiled = common.in_background(
            common.compile_train_step, config, devices, rates, layout, metrics=True, lengths=lengths
        )

        # `taught` is for rl.py --keep taught and core_eval.py --tasks heldout.
        state = run.start(parent, devices, layout, steps, rates, taught=vars(args) | recipe)
        if run.step == 0 < args.eval_every:
            run.note(val_bpb=common.bits_per_byte(run.model(state), val_rows, layout, lengths))
        train_step = compiled()
        for step in run.steps():
            if run.due(common.eval_interval(args, steps, may_overfit=steps > 2 * epoch)):
                run.note(val_bpb=common.bits_per_byte(run.model(state), val_rows, layout, lengths))
            drawn = [[example] for example in common.draw(examples, rows, step, args.seed)]
            batch = common.make_batch(devices, drawn, layout.shape)
            state, metrics = train_step(state, batch, common.Schedule(peak * (1 - step / run.length)))
            run.record(state, metrics)  # logs the step, and saves when it is time and at the last
        model = run.model(state)
        run.note(val_bpb=common.bits_per_byte(model, val_rows, layout, lengths), **common.samples(model, val))
    # Leaving `with` chose the model to hand on, the last or the best, and wrote summary.json.


def parse_args(argv: Sequence[str]) -> argparse.Namespace:
    parser = common.tuning_parser(__doc__, MIXTURE, eval_every=100)
    parser.flag("--examples-per-step", common.at_least(1), 32, "conversations in a step")
    parser.flag("--num-epochs", common.at_least(1), None, "passes over the data, unless --num-iterations is given")
    parser.flag("--init-lr-frac", common.at_least(0, float), None, "multiplies every learning rate")
    about = (
        "two epochs and 100 steps at least, at half of pretraining's rates; or else one gentle epoch, at an "
        "--init-lr-frac of 0.02 (default: if --data has a file of yours)"
    )
    parser.add_argument("--fit-data", action=argparse.BooleanOptionalAction, help=about)
    args = common.with_data(parser.parse_args(argv), MIXTURE, VALIDATION)
    # The stage reads `epochs` and `lr_frac`. The two flags keep their plain defaults, as in stored runs.
    args.epochs, args.lr_frac = args.num_epochs or (None if args.fit_data else 1), args.init_lr_frac
    args.num_epochs = args.num_epochs or 1
    if args.init_lr_frac is None:
        args.init_lr_frac, args.lr_frac = 0.02, 0.5 if args.fit_data else 0.02
    return args


if __name__ == "__main__":
    common.run_script(main)
