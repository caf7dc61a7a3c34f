"""jaxchat's whole model for transformers, which loads this file under trust_remote_code. export.py copies it.

It follows section 1 of jaxchat's common.py, with the same names. Axes: B rows, T new positions, S all positions,
C channels of a head.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class JaxchatConfig(PretrainedConfig):
    """Its fields come from config.json: those of jaxchat's Config, and each layer's window."""

    model_type = "jaxchat"


def _norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=torch.finfo(torch.float32).eps)


def _gate(x: Tensor, linear: nn.Linear) -> Tensor:
    return torch.sigmoid(linear(x[..., : linear.in_features]))


def _rotary(x: Tensor, angles: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([a * cos + b * sin, b * cos - a * sin], dim=-1).to(x.dtype)


class _Layer(nn.Module):
    def __init__(self, config: JaxchatConfig, index: int, has_values: bool) -> None:
        super().__init__()
        self.config, self.index = config, index
        width, kv_width = config.width, config.kv_heads * config.head_dim
        self.q, self.k, self.v = (nn.Linear(width, size, bias=False) for size in (width, kv_width, kv_width))
        self.attn_proj = nn.Linear(width, width, bias=False)
        self.fc = nn.Linear(width, round(config.mlp_ratio * width), bias=False)
        self.mlp_proj = nn.Linear(self.fc.out_features, width, bias=False)
        if has_values:
            self.value_gate = nn.Linear(config.value_gate_channels, config.kv_heads, bias=False)

    def _attention(self, x: Tensor, values: Tensor | None, angles: Tensor, visible: Tensor, cache: Any) -> Tensor:
        config = self.config
        q, k, v = (linear(x).unflatten(-1, (-1, config.head_dim)) for linear in (self.q, self.k, self.v))
        q, k = (config.qk_gain * _norm(_rotary(part, angles)) for part in (q, k))
        if values is not None:
            v = v + config.value_gate_scale * _gate(x, self.value_gate)[..., None] * values.view_as(v)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))  # (B, heads, T, C)
        if cache is not None:
            k, v = cache.update(k, v, self.index)
        y = functional.scaled_dot_product_attention(q, k, v, visible[:, None], enable_gqa=True)
        return self.attn_proj(y.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, *for_attention: Any) -> Tensor:
        x = x + self._attention(_norm(x), *for_attention)
        return x + self.mlp_proj(self.fc(_norm(x)).relu().square())


class JaxchatForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = JaxchatConfig

    def __init__(self, config: JaxchatConfig) -> None:
        super().__init__(config)
        valued = range(config.depth - 1, -1, -2) if config.value_embeddings else []
        widths = {"wte": config.width} | {f"value_{index}": config.kv_heads * config.head_dim for index in valued}
        self.tables = nn.ModuleDict({name: nn.Embedding(config.vocab_size, width) for name, width in widths.items()})
        self.layers = nn.ModuleList(_Layer(config, index, index in valued) for index in range(config.depth))
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)
        self.resid_lambdas = nn.Parameter(torch.ones(config.depth))
        if config.x0:
            self.x0_lambdas = nn.Parameter(torch.zeros(config.depth))
        if config.smear:
            self.smear_gate = nn.Linear(config.smear_channels, 1, bias=False)
            self.smear_lambda = nn.Parameter(torch.zeros(1))
        if config.backout:
            self.backout_lambda = nn.Parameter(torch.zeros(1))
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.tables["wte"]

    def _embed(self, tokens: Tensor, is_real: Tensor, cache: Any) -> Tensor:
        x = every = _norm(self.tables["wte"](tokens))
        if cache is not None:  # the smear needs the token before, so one more layer of the cache keeps the embeddings
            every = cache.update(x[:, None], x[:, None], self.config.depth)[0][:, 0]
        if not self.config.smear:
            return x
        before = functional.pad(every * is_real[..., None], (0, 0, 1, -1))[:, -x.shape[1] :]
        return x + self.smear_lambda * _gate(x, self.smear_gate) * before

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
        for name in ("position_ids", "inputs_embeds", "output_hidden_states", "output_attentions"):
            if options.get(name) is not None and options[name] is not False:
                raise ValueError(f"this model does not take {name}")
        config, device = self.config, input_ids.device
        cache = past_key_values if cache is None else cache
        cache = DynamicCache() if use_cache and cache is None else cache
        if cache is not None and not isinstance(cache, DynamicCache):
            raise ValueError("this model takes only the default, dynamic cache")
        B, T = input_ids.shape
        S = T + (0 if cache is None else cache.get_seq_length())
        is_real = (input_ids.new_ones(B, S) if attention_mask is None else attention_mask).bool()
        positions = is_real.cumsum(dim=1) - 1  # padding takes up none
        distance = positions[:, -T:, None] - positions[:, None]  # (B, T, S)
        steps = torch.arange(0, config.head_dim, 2, dtype=torch.float64) / config.head_dim
        angles = positions[:, -T:, None, None] * (config.rotary_base**-steps).float().to(device)  # (B, T, 1, C / 2)

        x = x0 = self._embed(input_ids, is_real, cache)
        for index, layer in enumerate(self.layers):
            x = self.resid_lambdas[index] * x + (self.x0_lambdas[index] * x0 if config.x0 else 0)
            values = self.tables[f"value_{index}"](input_ids) if f"value_{index}" in self.tables else None
            visible = is_real[:, None] & (distance >= 0) & (distance <= config.windows[index])
            x = layer(x, values, angles, visible, cache)
            if index == config.depth // 2:
                middle = x
        if config.backout:
            x = x - self.backout_lambda * middle
        logits = self.lm_head(_norm(x)).float()
        if config.soft_cap:
            logits = config.soft_cap * torch.tanh(logits / config.soft_cap)
        loss = None if labels is None else self.loss_function(logits, labels, config.vocab_size, **options)
        return CausalLMOutputWithPast(loss, logits, cache)
