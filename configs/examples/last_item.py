"""A non-causal next-item model, trained on every prefix with a label at the last position only."""

import flax.linen as nn

import jaxrec


class BidirectionalEncoder(jaxrec.Model):
    """Every position attends to its whole sequence, so a label at any position but the last would be visible."""

    @nn.compact
    def encode(self, batch, train):
        x = self.embed(batch.items) + self.table("position_table", self.sizes.max_len)[batch.positions]
        mask = jaxrec.visible(batch, causal=False)[:, None]
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x), mask=mask)
        return nn.LayerNorm()(x)


def get_config(recipe="sasrec_softmax"):
    # train.batch_size counts prefixes, and an epoch has one for each training event but a user's first.
    config = jaxrec.get_config(f"demo:{recipe}", {"train.task": "last_item", "train.batch_size": 256})
    return config.with_model(BidirectionalEncoder(), "bidirectional")
