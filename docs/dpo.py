"""Direct preference optimization (arXiv 2305.18290), as a whole stage. Copy it beside common.py.

Each line of its file is {"prompt": ..., "chosen": ..., "rejected": ...}.

python dpo.py --from runs/demo/sft --data pairs.jsonl --out runs/mine/dpo
"""

from pathlib import Path

import jax
import numpy as np

import common

BETA, PAIRS, LENGTH = 0.1, 16, 64  # PAIRS to a step, and LENGTH tokens to a row


def dpo_loss(config, devices, params, chosen):
    rejected, reference_gap, share = chosen.extra
    ours = [common.target_log_probs(config, devices, params, batch).sum(axis=1) for batch in (chosen, rejected)]
    return -(share * jax.nn.log_sigmoid(BETA * (ours[0] - ours[1] - reference_gap))).sum(), {}


def gap(model, chosen, rejected):
    """How much likelier each chosen reply is than its rejected one, in nats."""
    return (common.log_probs(model, chosen) - common.log_probs(model, rejected)).sum(axis=1)


def make_batch(reference, pairs):
    sides = [[[pair[side]] for pair in pairs] for side in (0, 1)]
    chosen, rejected = (common.make_batch(reference.devices, rows, (PAIRS, LENGTH)) for rows in sides)
    [share] = common.split_rows(reference.devices, np.full(PAIRS, 1 / PAIRS, np.float32))
    return chosen._replace(extra=(rejected, gap(reference, chosen, rejected), share))


def margin(model, batch):
    rejected, reference_gap, _ = batch.extra
    return float(common.to_host(gap(model, batch._replace(extra=None), rejected) - reference_gap).mean())


@common.stage
def main(argv):
    parser = common.training_parser(__doc__, eval_every=20)
    parser.flag("--data", Path, None, "a .jsonl file of pairs", required=True, recipe=False)
    args = parser.parse_args(argv)
    common.start_jax(args)
    parent = common.load_checkpoint(args.parent)
    config, tokenizer, base = parent[:3]
    devices = common.training_devices(args, config.head_dim)
    layout = common.make_layout(devices, PAIRS, LENGTH, args.device_batch_size, "PAIRS", config)
    rates, steps = common.given_rates(args, base.rates), args.num_iterations or 100
    peak = common.tuning_peak(0.05, base.total_batch_size)

    def render(row, side):
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        return tokenizer.render(turns)

    by_prompt = {row["prompt"]: row for _, row in common.read_jsonl(args.data)}  # one pair for each prompt
    pairs = [(render(row, "chosen"), render(row, "rejected")) for row in by_prompt.values()]
    pairs = common.shuffled([pair for pair in pairs if all(len(x.tokens) <= LENGTH + 1 for x in pair)], seed=0)
    common.log(f"{len(pairs)} pairs have a prompt of their own and fit in {LENGTH} tokens; {PAIRS} are held out")

    with common.Run(args, "dpo", parent, {"the data": common.fingerprint_files([args.data])}) as run:
        reference = common.load_model(parent, args.dtype, args.other_code)
        held_out = make_batch(reference, pairs[:PAIRS])
        state = run.start(parent, devices, layout, steps, rates)
        train_step = common.compile_train_step(config, devices, rates, layout, loss=dpo_loss, extra=held_out.extra)
        for step in run.steps():
            if run.due(args.eval_every):
                run.note(margin=margin(run.model(state), held_out))
            batch = make_batch(reference, common.draw(pairs[PAIRS:], PAIRS, step, args.seed))
            state, loss = train_step(state, batch, common.Schedule(peak * (1 - step / steps)))
            run.record(state, loss)
        run.note(margin=margin(run.model(state), held_out))


if __name__ == "__main__":
    common.run_script(main)
