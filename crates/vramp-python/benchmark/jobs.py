"""Eight real jobs, on randomly initialised models."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from random import Random
from typing import Any

import torch
import torchvision
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GAT
from transformers import (
    BertConfig,
    BertModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
)

LORA_BATCH = 4


@dataclass
class Job:
    """`step` draws its shapes from the generator, and returns something that depends on all it did."""

    model: nn.Module
    steps: int
    step: Callable[[Random], Tensor]
    optimizer: torch.optim.Optimizer | None = None


def _build(make: Callable[[], Any], dtype: torch.dtype = torch.bfloat16) -> Any:
    with torch.device("cuda"):
        return make().to(dtype)


def _llama(layers: int, width: int = 2048, vocabulary: int = 32000) -> Any:
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=4,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
    )
    return _build(lambda: LlamaForCausalLM(config))


def _length(random: Random, least: int, most: int) -> int:
    return int(min(most, max(least, random.lognormvariate(0, 0.6) * most / 3)))


def _tokens(batch: int, length: int, vocabulary: int = 32000) -> Tensor:
    return torch.randint(5, vocabulary, (batch, length), device="cuda")


def _training(model: Any, steps: int, loss: Callable[[Random], Tensor], mixed: bool = False) -> Job:
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=1e-5)

    def step(random: Random) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
            value = loss(random)
        torch.autograd.backward(value)
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return Job(model.train(), steps, step, optimizer)


def _language(model: Any, steps: int, batch: int, lengths: range, mixed: bool = False) -> Job:
    def loss(random: Random) -> Any:
        tokens = _tokens(batch, _length(random, lengths.start, lengths.stop))
        return model(input_ids=tokens, labels=tokens).loss

    return _training(model, steps, loss, mixed)


def gpt2_fixed() -> Job:
    """Training with one shape."""
    model = _build(lambda: GPT2LMHeadModel(GPT2Config()), torch.float32)
    return _language(model, 10, 16, range(1024, 1024), mixed=True)


def llama_varlen() -> Job:
    """Training with a new length at each step."""
    return _language(_llama(12), 24, 8, range(64, 2048))


def lora_checkpointed(batch: int = LORA_BATCH) -> Job:
    """Fine-tuning with recomputed activations and a large vocabulary."""
    model = _llama(12, 3072, 128256)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    adapters = LoraConfig(r=16, target_modules=["q_proj", "v_proj", "up_proj"])
    return _language(get_peft_model(model, adapters), 14, batch, range(128, 3072))


def moe_train() -> Job:
    """Training experts whose shares of a batch differ at each step."""
    config = MixtralConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=6,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_local_experts=8,
    )
    config._experts_implementation = "eager"
    return _language(_build(lambda: MixtralForCausalLM(config)), 12, 16, range(256, 2048))


def llm_generate() -> Job:
    """Generation, whose cache of keys and values grows by concatenation."""
    model = _llama(8).eval()

    def step(random: Random) -> Any:
        prompts = _tokens(random.randint(4, 48), _length(random, 128, 3000))
        options = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False}
        mask = torch.ones_like(prompts)
        return model.generate(prompts, attention_mask=mask, pad_token_id=0, **options).sum()

    return Job(model, 6, step)


def resnet_multiscale() -> Job:
    """Training on images of seven sizes."""
    model = _build(torchvision.models.resnet50, torch.float32)

    def loss(random: Random) -> Tensor:
        side = random.choice(range(160, 353, 32))
        images = torch.randn(128, 3, side, side, device="cuda")
        return cross_entropy(model(images), torch.randint(1000, (128,), device="cuda"))

    return _training(model, 16, loss, mixed=True)


def gnn_sampled() -> Job:
    """Training on sampled graphs of very different sizes."""
    model = _build(lambda: GAT(256, 256, 3, 47, heads=4), torch.float32)

    def loss(random: Random) -> Tensor:
        nodes = _length(random, 20000, 300000)
        edges = torch.randint(nodes, (2, int(nodes * random.uniform(4, 10))), device="cuda")
        scores = model(torch.randn(nodes, 256, device="cuda"), edges)
        return cross_entropy(scores, torch.randint(47, (nodes,), device="cuda"))

    return _training(model, 30, loss)


def two_models_four_streams() -> Job:
    """Serving two models, with each request on the next of four streams."""
    models = [_build(lambda: BertModel(BertConfig())).eval(), _llama(6).eval()]
    streams = cycle([torch.cuda.Stream() for _ in range(4)])

    def step(random: Random) -> Any:
        with torch.cuda.stream(next(streams)), torch.no_grad():
            model = random.choice(models)
            tokens = _tokens(random.randint(8, 96), _length(random, 32, 512), 30000)
            return model(input_ids=tokens)[0].sum(dtype=torch.float32)

    return Job(nn.ModuleList(models), 48, step)
