"""Keeps t5-small to a list of allowed outputs, with a trie as the logits processor.

The trie is a pytree of arrays, so another one of the same shapes compiles nothing.
"""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax import SpecDec
from specdec_jax import functional as F

ALLOWED = ["Der Zug hat Verspätung.", "Der Zug fällt aus.", "Der Laden ist zu.", "Danke sehr."]
TEXTS = ["The train is late.", "The shop is closed.", "Thank you so much."]


@flax.struct.dataclass
class Trie:
    """Each node lists the tokens that may follow it. The last node has none."""

    tokens: Array  # [nodes, most children], padded with -1
    children: Array  # [nodes, most children]: the node that each of those tokens leads to

    @classmethod
    def of(cls, outputs: F.Source) -> "Trie":
        nodes: list[dict[int, int]] = [{}]
        for ids, length in zip(outputs.ids.tolist(), outputs.lengths.tolist(), strict=True):
            node = 0
            for token in ids[:length]:
                if token not in nodes[node]:
                    nodes[node][token] = len(nodes)
                    nodes.append({})
                node = nodes[node][token]
        tokens, children = np.full((2, len(nodes), max(map(len, nodes))), -1)
        for node, edges in enumerate(nodes):
            tokens[node, : len(edges)] = list(edges)
            children[node, : len(edges)] = list(edges.values())
        return cls(jnp.asarray(tokens), jnp.asarray(children))

    def __call__(self, scores: Array, tokens: Array, length: Array) -> Array:
        # A draft may leave the trie. It then leads to node -1, where nothing is allowed.
        def descend(position: Array, node: Array) -> Array:
            return jnp.where(self.tokens[node] == tokens[position], self.children[node], -1).max()

        following = self.tokens[jax.lax.fori_loop(0, length, descend, 0)]
        nothing = jnp.zeros(len(scores), bool)
        allowed = nothing.at[following].set(True, mode="drop", wrap_negative_indices=False)
        return jnp.where(allowed, scores, -jnp.inf)


model = SpecDec.from_pretrained("google-t5/t5-small")
trie = Trie.of(model.tokenize_targets(ALLOWED))  # These have the end token, and any forced one.
for num_beams in (1, 4):
    results = model.generate(
        TEXTS, prefix="translate English to German: ", logits_processor=trie, num_beams=num_beams
    )
    for text, result in zip(TEXTS, results, strict=True):
        print(f"num_beams={num_beams}: {text} -> {result.text}")
