"""Measures a padded PyTorch SASRec on a JSON job from `peers.py`. It runs in the peers' environment, without jaxrec.

The sequences, the shuffling and the negative sampling stay on the device, Adam is fused, and matrix products use TF32,
as JAX's do. On CUDA, a whole step is one graph replay, and the host synchronizes once per epoch. On a CPU, steps run
eagerly. Negatives are uniform over the catalog: unlike jaxrec's, they may be items that the user has seen.
"""

import json
import math
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

HEAD_ALIGNMENT = 8  # the fused attention kernels require an aligned head dimension
WARMUP_STEP_COUNT = 3


class Block(nn.Module):
    """A pre-norm block or, if `pre_norm` is false, the block of the SASRec authors' code."""

    def __init__(self, dim, head_count, dropout_rate, pre_norm):
        super().__init__()
        self.head_count, self.dropout_rate, self.pre_norm = head_count, dropout_rate, pre_norm
        self.attention_norm, self.ffn_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        if pre_norm:
            self.query_key_value = nn.Linear(dim, 3 * dim)
            self.attention_output = nn.Sequential(nn.Linear(dim, dim), nn.Dropout(dropout_rate))
        else:
            self.query, self.key_value = nn.Linear(dim, dim), nn.Linear(dim, 2 * dim)
        self.ffn = nn.Sequential(
            nn.Linear(dim, dim), nn.ReLU(), nn.Dropout(dropout_rate), nn.Linear(dim, dim), nn.Dropout(dropout_rate)
        )

    def apply_attention(self, *projections):
        """Rows are padded on the right, so the causal mask also hides the padding from every event."""
        heads = [projection.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for projection in projections]
        head_dim = heads[0].shape[-1]
        if padding := -head_dim % HEAD_ALIGNMENT:
            heads = [functional.pad(head, (0, padding)) for head in heads]
        attended = functional.scaled_dot_product_attention(
            *heads, dropout_p=self.dropout_rate, is_causal=True, scale=head_dim**-0.5
        )
        return attended[..., :head_dim].transpose(1, 2).flatten(2)

    def forward(self, x):
        y = self.attention_norm(x)
        if self.pre_norm:
            x = x + self.attention_output(self.apply_attention(*self.query_key_value(y).chunk(3, -1)))
            return x + self.ffn(self.ffn_norm(x))
        y = self.ffn_norm(y + self.apply_attention(self.query(y), *self.key_value(x).chunk(2, -1)))
        return y + self.ffn(y)


class SASRec(nn.Module):
    """Maps a batch of sequences to the mean next-item loss. Item 0 is padding."""

    def __init__(self, item_count, job):
        super().__init__()
        dim, self.loss_kind = job["dim"], job["loss"]
        self.item_table = nn.Embedding(item_count + 1, dim, padding_idx=0)
        self.position_table = nn.Parameter(torch.empty(job["max_len"], dim))
        nn.init.xavier_uniform_(self.item_table.weight)
        nn.init.xavier_uniform_(self.position_table)
        blocks = [Block(dim, job["heads"], job["dropout"], job["pre_norm"]) for _ in range(job["blocks"])]
        self.encoder = nn.Sequential(nn.Dropout(job["dropout"]), *blocks, nn.LayerNorm(dim))

    def forward(self, sequences):
        inputs, labels = sequences[:, :-1], sequences[:, 1:]
        queries = self.encoder(self.item_table(inputs) * self.item_table.embedding_dim**0.5 + self.position_table)
        if self.loss_kind == "softmax":
            logits = functional.linear(queries.flatten(0, 1), self.item_table.weight)
            return functional.cross_entropy(logits, labels.flatten(), ignore_index=0)
        negatives = torch.randint_like(labels, 1, self.item_table.num_embeddings)
        positive_scores, negative_scores = (self.item_table(torch.stack([labels, negatives])) * queries).sum(-1)
        has_label = labels > 0
        losses = functional.softplus(-positive_scores) + functional.softplus(negative_scores)
        return (losses * has_label).sum() / has_label.sum()


class Trainer:
    """Holds every input of a step in a tensor with a fixed address, so that a CUDA graph can replay the step."""

    def __init__(self, sequences, item_count, job):
        device = torch.device(job["device"])
        self.sequence_count = len(sequences)
        self.step_count = math.ceil(self.sequence_count / job["batch_size"])
        # An extra row of padding fills the last batch.
        self.sequences = functional.pad(torch.from_numpy(sequences), (0, 0, 0, 1)).to(device)
        self.row_indices = torch.full((self.step_count, job["batch_size"]), self.sequence_count, device=device)
        self.step_index = torch.zeros(1, dtype=torch.long, device=device)
        self.loss_sum = torch.zeros((), device=device)
        self.model = SASRec(item_count, job).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True, capturable=device.type == "cuda")

    def start_epoch(self):
        permutation = torch.randperm(self.sequence_count, device=self.sequences.device)
        self.row_indices.view(-1)[: self.sequence_count] = permutation
        self.step_index.zero_()
        self.loss_sum.zero_()

    def run_step(self):
        row_indices = self.row_indices.index_select(0, self.step_index).squeeze(0)
        self.optimizer.zero_grad()
        loss = self.model(self.sequences.index_select(0, row_indices))
        loss.backward()
        self.optimizer.step()
        self.loss_sum += loss.detach()
        self.step_index += 1

    def capture_step(self):
        """Returns a function that replays `run_step` as a CUDA graph. Capture requires a warm-up on a side stream."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARMUP_STEP_COUNT):
                self.start_epoch()
                self.run_step()
        torch.cuda.current_stream().wait_stream(stream)
        self.optimizer.zero_grad()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.run_step()
        return graph.replay


def pad_sequences(user_indices, item_indices, length):
    """Returns the last `length` items of each user who has a label, padded on the right. Events are sorted by user."""
    sequences = np.split(item_indices, np.flatnonzero(np.diff(user_indices)) + 1)
    truncated = [sequence[-length:] for sequence in sequences if len(sequence) > 1]
    return np.stack([np.pad(sequence, (0, length - len(sequence))) for sequence in truncated]).astype(np.int64)


def main(job):
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if job["device"] == "cuda" else "highest")
    user_indices, item_indices = np.load(job["events_path"])
    trainer = Trainer(pad_sequences(user_indices, item_indices, job["max_len"] + 1), job["item_count"], job)
    run_step = trainer.capture_step() if job["device"] == "cuda" else trainer.run_step
    durations_s, losses = [], []
    for _ in range(job["epoch_count"]):
        start_time = time.perf_counter()
        trainer.start_epoch()
        for _ in range(trainer.step_count):
            run_step()
        losses.append(trainer.loss_sum.item() / trainer.step_count)  # waits for the device
        durations_s.append(time.perf_counter() - start_time)
    print(json.dumps({"epoch_durations_s": durations_s, "losses": losses}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
