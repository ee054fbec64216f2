"""A small PyTorch transformer learns to spell Python's own documentation, on several ranks.

torchrun --nproc-per-node 2 examples/train_torch.py --codec onebit
torchrun --nproc-per-node 2 examples/train_torch.py --codec int4 --hook
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

import chainer_ub.torch as ubt

LENGTH = 16


class Speller(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(128, width), nn.Embedding(LENGTH, width)
        for table in self.letters, self.places:
            nn.init.normal_(table.weight, std=0.3)
        layer = nn.TransformerEncoderLayer(
            width, 2, 2 * width, 0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(
            layer, 2, nn.LayerNorm(width), enable_nested_tensor=False
        )
        self.out = nn.Linear(width, 128)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss of guessing each letter from those before it."""
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        x = self.layers(self.letters(text[:, :-1]) + self.places.weight, mask, is_causal=True)
        return nn.functional.cross_entropy(self.out(x).flatten(0, 1), text[:, 1:].flatten())


def passages() -> tuple[torch.Tensor, torch.Tensor]:
    """For training, and held out."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    rows = torch.tensor(list(text)).unfold(0, LENGTH + 1, LENGTH)
    held_out = torch.arange(len(rows)) % 25 == 0
    return rows[~held_out], rows[held_out]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codec", default="onebit")
    parser.add_argument("--hook", action="store_true", help="keep DDP, and give it the hook")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())  # Each rank draws its own batches.
    (train, test), model = passages(), Speller()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.9, 0.95))
    if args.hook:
        model = nn.parallel.DistributedDataParallel(model)
        exchange = ubt.QuantizationState(args.codec)
        model.register_comm_hook(exchange, ubt.quantization_hook)
    else:
        exchange = optimizer = ubt.DistributedOptimizer(
            optimizer, model, args.codec, max_grad_norm=1
        )

    for _ in range(args.steps):
        optimizer.zero_grad()
        model(train[torch.randint(len(train), (16,))]).backward()
        if args.hook:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    with torch.no_grad():
        loss = model.eval()(test)
    if dist.get_rank() == 0:
        print(f"held-out loss {loss:.3f}, {exchange.stats.ratio:.1f} times fewer bytes")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
