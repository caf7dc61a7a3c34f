"""jaxchat's whole model for transformers, which loads this file under trust_remote_code. export.py copies it.

It follows the model in jaxchat's common.py, with the same names. Axes: B rows, T new positions, S all positions,
C channels of a head.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class JaxchatConfig(PretrainedConfig):
    """Its fields come from config.json: those of jaxchat's Config, each layer's window, and the weights' shapes."""

    model_type = "jaxchat"


def _module(shape: Any) -> Any:
    """The module that holds a weight of this shape, or a tree of them."""
    match shape:
        case [int(outputs), inputs]:
            return nn.Linear(inputs, outputs, bias=False)
        case [int()]:
            return nn.Parameter(torch.zeros(shape))
        case list():
            return nn.ModuleList(map(_module, shape))
    return nn.ModuleDict({name: _module(part) for name, part in shape.items()})


def _gate(x: Tensor, linear: nn.Linear) -> Tensor:
    return linear(x[..., : linear.in_features]).sigmoid()


def _rotary(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return (x * angles.cos() + torch.cat([b, -a], dim=-1) * angles.sin()).to(x.dtype)


class JaxchatForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = JaxchatConfig

    def __init__(self, config: JaxchatConfig) -> None:
        super().__init__(config)
        self.tables = nn.ModuleDict({name: nn.Embedding(*shape) for name, shape in config.tables.items()})
        for name, shape in config.shapes.items():
            setattr(self, name, _module(shape))
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.tables.wte

    def _norm(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self.config.norm_eps)

    def _mlp(self, layer: Any, x: Tensor) -> Tensor:
        hidden = layer.fc(x)
        return layer.mlp_proj(hidden * (functional.silu(layer.mlp_gate(x)) if self.config.gated_mlp else hidden.relu()))

    def _embed(self, tokens: Tensor, is_real: Tensor, cache: Any) -> Tensor:
        x = self.tables.wte(tokens)
        x = self._norm(x) if self.config.embedding_norm else x
        # The smear needs the token before, so one more layer of the cache keeps the embeddings.
        every, _ = cache.update(x[:, None], x[:, None], self.config.depth)
        if not self.config.smear:
            return x
        before = functional.pad(every[:, 0] * is_real[..., None], (0, 0, 1, -1))[:, -x.shape[1] :]
        return x + self.smear_lambda * _gate(x, self.smear_gate) * before

    def _attention(self, index: int, x: Tensor, tokens: Tensor, angles: Tensor, seen: Tensor, cache: Any) -> Tensor:
        config, layer = self.config, self.layers[index]
        q, k, v = (layer[name](x).unflatten(-1, (-1, config.head_dim)) for name in "qkv")
        q, k = _rotary(q, angles), _rotary(k, angles)
        if config.qk_norm:
            q, k = config.qk_gain * self._norm(q), config.qk_gain * self._norm(k)
        if "value_gate" in layer:
            embedding = self.tables[f"value_{index}"](tokens).view_as(v)
            v = v + config.value_gate_scale * _gate(x, layer.value_gate)[..., None] * embedding
        k, v = cache.update(k.transpose(1, 2), v.transpose(1, 2), index)  # (B, heads, S, C)
        y = functional.scaled_dot_product_attention(q.transpose(1, 2), k, v, seen[:, None], enable_gqa=True)
        return layer.attn_proj(y.transpose(1, 2).flatten(2))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,  # the cache's earlier name
        labels: Tensor | None = None,
        use_cache: bool = False,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        for name in "position_ids inputs_embeds output_hidden_states output_attentions".split():
            if options.get(name) is not None and options[name] is not False:
                raise ValueError(f"this model does not take {name}")
        config = self.config
        given = past_key_values if cache is None else cache
        cache = DynamicCache() if given is None else given
        if not isinstance(cache, DynamicCache):
            raise ValueError("this model takes only the default, dynamic cache")
        B, T = input_ids.shape
        if attention_mask is None:
            attention_mask = input_ids.new_ones(B, cache.get_seq_length() + T)
        is_real = attention_mask.bool()
        positions = is_real.cumsum(1) - 1  # padding takes up none
        distance = positions[:, -T:, None] - positions[:, None]  # (B, T, S)
        steps = torch.arange(0, config.head_dim, 2).double().repeat(2) / config.head_dim
        angles = positions[:, -T:, None, None] * (config.rotary_base**-steps).float().to(self.device)

        x = x0 = self._embed(input_ids, is_real, cache)
        for index, layer in enumerate(self.layers):
            x = self.resid_lambdas[index] * x
            if config.x0:
                x = x + self.x0_lambdas[index] * x0
            seen = is_real[:, None] & (distance >= 0) & (distance <= config.windows[index])
            x = x + self._attention(index, self._norm(x), input_ids, angles, seen, cache)
            x = x + self._mlp(layer, self._norm(x))
            if index == config.depth // 2:
                middle = x
        if config.backout:
            x = x - self.backout_lambda * middle
        logits = self.lm_head(self._norm(x))[..., : config.vocab_size].float()  # without the vocabulary's padding
        if config.soft_cap:
            logits = config.soft_cap * torch.tanh(logits / config.soft_cap)
        loss = None if labels is None else self.loss_function(logits, labels, config.vocab_size, **options)
        return CausalLMOutputWithPast(loss, logits, cache if use_cache else given)
