"""Alternates between generation and training on one GPU that cannot hold both, as an RL trainer does.

A small transformer generates text with a CUDA graph and a KV cache, and is then trained on that text.
Each side sleeps while the other works. `--no-sleep` lifts the limit instead, and gives the same losses.
It prints them as JSON, with the peaks of memory.
"""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import vramp
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention

GIB = 1 << 30
WIDTH, HEADS, LAYERS, VOCABULARY, LENGTH = 1024, 16, 8, 8192, 128
GENERATED, TRAINED, ROUNDS, LIMIT_GIB = 2048, 192, 4, 12


class Layer(nn.Module):  # type: ignore[misc]
    """Attention and an MLP."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden: Tensor, positions: Tensor, cache: Tensor | None) -> Tensor:
        """With a cache, `hidden` is one token of each sequence."""
        qkv = self.qkv(self.norms[0](hidden)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if cache is None:
            attended = scaled_dot_product_attention(*qkv, is_causal=True)
        else:
            cache.index_copy_(3, positions, qkv[1:])
            is_seen = torch.arange(LENGTH, device="cuda") <= positions[:, None]
            attended = scaled_dot_product_attention(qkv[0], *cache, attn_mask=is_seen)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(gelu(self.up(self.norms[1](hidden))))


class Model(nn.Module):  # type: ignore[misc]
    """Gives the logits of the next tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers, self.head = (
            nn.ModuleList(Layer() for _ in range(LAYERS)),
            nn.Linear(WIDTH, VOCABULARY),
        )

    def forward(
        self, tokens: Tensor, positions: Tensor, caches: list[Tensor] | None = None
    ) -> Tensor:
        """There is one cache for each layer, if any."""
        hidden = self.tokens(tokens) + self.positions(positions)
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, positions, caches[index] if caches else None)
        return self.head(hidden)


class Engine:
    """Decodes greedily. It keeps nothing from one call to the next, and so needs no backup."""

    def __init__(self, model: Model) -> None:
        shape = 2, GENERATED, HEADS, LENGTH, WIDTH // HEADS
        self.caches = [
            torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for _ in range(LAYERS)
        ]
        self.token = torch.zeros(GENERATED, 1, dtype=torch.long, device="cuda")
        self.position, self.graph = torch.zeros_like(self.token[0]), torch.cuda.CUDAGraph()
        with torch.no_grad():
            model(self.token, self.position, self.caches)
            with torch.cuda.graph(self.graph):
                self.token.copy_(model(self.token, self.position, self.caches).argmax(-1))

    def generate(self, prompts: Tensor) -> Tensor:
        """Continues each token to a whole sequence, which it returns on the host."""
        tokens = [self.token.copy_(prompts).clone()]
        for position in range(LENGTH):
            self.position.fill_(position)
            self.graph.replay()
            tokens.append(self.token.clone())
        return torch.cat(tokens, 1).cpu()


def train(model: Model, optimizer: torch.optim.Optimizer, text: Tensor) -> float:
    """One step, whose kernels give the same bits in each run."""
    torch.use_deterministic_algorithms(True)
    logits = model(text[:, :-1], torch.arange(LENGTH, device="cuda"))
    loss = cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.use_deterministic_algorithms(False)
    return float(loss.item())


def main() -> None:
    """Runs the rounds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-sleep", action="store_true")
    sleeps, requested, reserved = not parser.parse_args().no_sleep, [0], [0]
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    vramp.torch.install()
    if sleeps:
        torch.cuda.set_per_process_memory_fraction(LIMIT_GIB * GIB / torch.cuda.mem_get_info()[1])

    @contextmanager
    def turn_of(tag: str, backup: bool) -> Iterator[None]:
        with vramp.region(tag, backup):
            vramp.wake(tag)
            torch.cuda.reset_peak_memory_stats()
            yield
        stats = torch.cuda.memory_stats()
        asleep = sum(it.allocated_bytes for it in vramp.regions().values() if it.is_asleep)
        requested.append(stats["requested_bytes.all.peak"] - asleep)
        reserved.append(stats["reserved_bytes.all.peak"])
        if sleeps:
            vramp.sleep(tag, keep_pinned=True)

    torch.manual_seed(0)
    model = Model().to("cuda", torch.bfloat16)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    with turn_of("engine", backup=False):
        engine = Engine(model)
    for _ in range(ROUNDS):
        with turn_of("engine", backup=False):
            text = engine.generate(torch.randint(VOCABULARY, (GENERATED, 1)))
        with turn_of("trainer", backup=True):
            losses.append(train(model, optimizer, text[:TRAINED].cuda()))
    peaks = {"peak_requested_gib": max(requested) / GIB, "peak_reserved_gib": max(reserved) / GIB}
    print(json.dumps({"losses": losses, "limit_gib": LIMIT_GIB if sleeps else None, **peaks}))


if __name__ == "__main__":
    main()
