"""A KL term, which holds a model near a frozen one, or distils that. The two must share a tokenizer, but not a size.

In a stage, give `compile_train_step` the arguments `loss=kl_loss(frozen, 0.5)` and the `extra` of any one batch, and
train on `with_frozen(frozen, batch)`. The frozen model's hidden states go along, since its logits would take V numbers
a token. This loss makes all of a microbatch's logits at once, so a large model may need a lower --device-batch-size.
"""

import jax

import common


@common.row_program
def hidden_states(config, devices, params, tokens):
    return common.forward(config, devices, params, tokens)[0]


def with_frozen(frozen, batch):
    return batch._replace(extra=hidden_states(frozen.config, frozen.devices, frozen.params, batch.inputs))


def kl_loss(frozen, strength):
    frozen_head = common.to_host(frozen.params["lm_head"])

    def loss(config, devices, params, batch):
        scores = common.logits(config, params["lm_head"], common.forward(config, devices, params, batch.inputs)[0])
        theirs = jax.nn.log_softmax(common.logits(frozen.config, frozen_head, batch.extra))
        kl = (jax.numpy.exp(theirs) * (theirs - jax.nn.log_softmax(scores))).sum(axis=-1)
        losses = common.cross_entropy(scores, batch.targets) + strength * kl
        return (losses * batch.weights).sum(), {"kl": (kl * batch.weights).sum()}

    return loss
