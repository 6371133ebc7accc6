"""`check_verifier` names each way to break the contract, and passes verifiers that keep it."""

import dataclasses

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import own_model
import pytest
import tiny

from specdec_jax import SpecDec, SpecDecError
from specdec_jax import functional as F

VOCAB, WIDTH, CAP = 19, 16, 12
SOURCE = F.Source(np.array([[5, 9, 4, 8, 6, 1], [7, 3, 1, 0, 0, 0]]), np.array([6, 3]))
POLICY = F.policy(start_token=0, end_tokens=1, max_new_tokens=CAP)
BEAMS = F.policy(start_token=0, end_tokens=1, max_new_tokens=CAP, num_beams=2)


@flax.struct.dataclass
class Chains:
    """One layer of attention with a KV cache, which has the one `fault` that it is given."""

    weights: dict
    fault: str = flax.struct.field(pytree_node=False, default="")
    rounds: bool = flax.struct.field(pytree_node=False, default=False)
    vocab_size = VOCAB

    @classmethod
    def of(cls, fault="", rounds=False):
        random = np.random.default_rng(0)
        rows = {"embed": VOCAB, "place": CAP, "kv": WIDTH, "head": VOCAB}
        weights = {name: random.normal(0, 0.4, (n, WIDTH)).astype("f4") for name, n in rows.items()}
        return cls(weights, fault, rounds)

    @property
    def drops_overflow(self):
        return self.fault in ("", "moves overflow")

    def product(self, formula, *operands):
        """With `rounds` it is a TPU's product, whose sums also depend a little on the shapes."""
        if self.rounds:
            noise = 1 + 3e-4 * np.sin(operands[0].size)
            operands = [(each * noise).astype(jnp.bfloat16).astype("f4") for each in operands]
        return jnp.einsum(formula, *operands)

    def attend(self, x, kv, mask):
        weights = jax.nn.softmax(jnp.where(mask, self.product("btw,bsw->bts", x, kv), -1e9))
        return x + self.product("bts,bsw->btw", weights, kv)

    def encode(self, source):
        memory = self.weights["embed"][source.ids]
        if self.fault == "divides by the width":
            memory *= 6 / source.ids.shape[1]
        return memory.swapaxes(0, 1) if self.fault == "time first" else memory

    def new_cache(self, memory, source_lengths, slots):
        cache = {"kv": jnp.zeros((len(memory), slots, WIDTH)), "memory": memory}
        cache |= {"lengths": source_lengths, "index": jnp.zeros_like(source_lengths)}
        return cache | ({"layers": jnp.zeros((3, len(memory)))} if self.fault == "layers" else {})

    def decode(self, cache, tokens, span):
        fault, size = self.fault, tokens.shape[1]
        start = {
            "own index": cache["index"],
            "no start": 0 * span.start,
            "first start": span.start[:1] + 0 * span.start,
            "last start": span.start.max() + 0 * span.start,
        }.get(fault, span.start)
        span = dataclasses.replace(span, start=start)
        positions = span.positions(size)
        if fault == "places from 0":
            positions -= start[:, None]
        if fault == "no depths":
            positions = start[:, None] + jnp.arange(size)
        mode = "fill" if fault == "no clip" else "clip"
        x = self.weights["embed"][tokens] + jnp.take(self.weights["place"], positions, 0, mode=mode)
        new = self.product("btw,wv->btv", x, self.weights["kv"])
        first = start if fault == "no first node" else span.first_slot
        written, slots = first[:, None] + jnp.arange(size), jnp.arange(cache["kv"].shape[1])
        kv = cache["kv"].at[jnp.arange(len(x))[:, None], written].set(new, mode="drop")
        if fault == "moves overflow":
            kv = jax.vmap(jax.lax.dynamic_update_slice_in_dim, (0, 0, 0, None))(kv, new, first, 0)

        mask = slots <= written[:, :, None]
        if fault == "not causal":
            mask = slots <= written[:, -1:, None]
        if fault == "sees stale slots":
            mask |= slots > written[:, -1:, None]
        if span.sees is not None and fault != "no tree mask":
            nodes = (slots - start[:, None])[:, None]
            sees = jnp.take_along_axis(span.sees, nodes.clip(0), 2, mode="fill", fill_value=False)
            mask = (nodes < 0) | sees
        is_real = jnp.arange(cache["memory"].shape[1]) < cache["lengths"][:, None, None]
        x = self.attend(self.attend(x, kv, mask), cache["memory"], is_real | (fault == "padding"))
        if fault == "batch norm":
            x -= 0.01 * x.mean(axis=0)
        logits = self.product("btw,vw->btv", x, self.weights["head"])
        logits = logits.at[..., 2].set(-1e9).at[..., 3].set(-jnp.inf)
        cache = cache | {"kv": kv, "index": cache["index"] + size}
        changes = {
            "grows": {"kv": jnp.concatenate([kv, new], axis=1)},
            "narrows": {"kv": kv.astype(jnp.bfloat16)},
            "gains a key": {"extra": start},
        }
        wrong = {"last logits": logits[:, -1], "nan": logits * jnp.nan}
        return wrong.get(fault, logits), cache | changes.get(fault, {})


@flax.struct.dataclass
class Trees(Chains):
    def keep_path(self, cache, start, path):
        rows, kv = jnp.arange(len(path))[:, None], cache["kv"]
        path = path[:1] if self.fault == "one path" else path
        kept = kv[rows, start[:, None] + path]
        moved = kv.at[rows, start[:, None] + jnp.arange(path.shape[1])].set(kept)
        return cache if self.fault == "keeps nothing" else cache | {"kv": moved}


FAULTS = {
    "last logits": "logits of shape",
    "time first": "first axis .* memory",
    "layers": r"first axis .* cache\['layers'\]",
    "grows": r"shape and dtype .* cache\['kv'\]",
    "narrows": "into bfloat16",
    "gains a key": "structure",
    "nan": "NaN",
    "no clip": "NaN.* clip an index",
    "own index": "not rewound",
    "not causal": "causal mask",
    "sees stale slots": "rejected drafts. Mask",
    "no start": "ignores span.start",
    "first start": "one start for the whole batch",
    "last start": "one start for the whole batch",
    "places from 0": "one token at a time",
    "padding": "padding leaks.* what it holds",
    "divides by the width": "padding leaks.* how much",
    "batch norm": "affect each other",
    "moves overflow": "drops_overflow",
    "no tree mask": "tree mask is wrong",
    "no depths": "a path of a tree",
    "keeps nothing": "keep_path is wrong",
    "one path": "keep_path is wrong",
    "no first node": "beam search",
}
ALSO_WHEN_ROUNDED = ["own index", "no start", "places from 0", "padding", "keeps nothing"]


@pytest.mark.parametrize(
    ("fault", "rounds"), [*((f, False) for f in FAULTS), *((f, True) for f in ALSO_WHEN_ROUNDED)]
)
def test_a_fault_is_named(fault, rounds):
    with pytest.raises(SpecDecError, match=FAULTS[fault]):
        F.check_verifier(Trees.of(fault, rounds), SOURCE, BEAMS)


@pytest.mark.parametrize("fault", ["padding", "first start", "batch norm"])
def test_one_source_with_no_padding_is_enough(fault):
    with pytest.raises(SpecDecError, match=FAULTS[fault]):
        F.check_verifier(Trees.of(fault), jax.tree.map(lambda part: part[:1], SOURCE), POLICY)


def test_flaxs_own_cache_is_named():
    attention = nn.MultiHeadAttention(2, decode=True)

    @flax.struct.dataclass
    class Stock(Chains):
        def new_cache(self, memory, source_lengths, slots):
            x = jnp.zeros((len(memory), slots, WIDTH))
            return attention.init(jax.random.key(0), x)["cache"]

    with pytest.raises(SpecDecError, match=r"cache_index.*decode=True"):
        F.check_verifier(Stock.of(), SOURCE, POLICY)


def test_what_is_no_verifier_is_named():
    class Plain:
        vocab_size, encode, new_cache, decode = (
            VOCAB,
            Chains.encode,
            Chains.new_cache,
            Chains.decode,
        )

    @flax.struct.dataclass
    class TracedSize(Chains):
        vocab_size: int = VOCAB

    cases = {
        "lacks encode, new_cache, decode, vocab_size": {},
        "must be a pytree": Plain(),
        "static under jax.jit": TracedSize.of(),
        "leaves must be arrays": Chains({"name": "text"}),
    }
    for message, given in cases.items():
        with pytest.raises(SpecDecError, match=message):
            F.check_verifier(given, SOURCE, POLICY)
    with pytest.raises(SpecDecError, match=r"outside jax\.jit"):
        jax.jit(F.check_verifier)(Chains.of(), SOURCE, POLICY)


@pytest.mark.parametrize(("rounds", "cap"), [(False, CAP), (True, CAP), (False, 1), (False, 3)])
def test_a_right_verifier_passes(rounds, cap):
    policy = F.policy(start_token=0, end_tokens=1, max_new_tokens=cap, num_beams=2)
    assert F.check_verifier(Trees.of(rounds=rounds), SOURCE, policy) is None


def test_verifiers_with_no_cache_and_with_array_sources_pass():
    def apply(model, source, tokens):
        cache = model.new_cache(model.encode(source), source.lengths, tokens.shape[1])
        return model.decode(cache, tokens, F.Span.leading(source.lengths))[0]

    features = F.Source(
        np.stack([own_model.features_of(row) for row in SOURCE.ids]), SOURCE.lengths
    )
    assert F.check_verifier(F.from_logits(apply, Chains.of(), VOCAB), SOURCE, POLICY) is None
    assert F.check_verifier(own_model.smaller(), SOURCE, POLICY) is None
    assert F.check_verifier(own_model.smaller(), features, POLICY) is None


@pytest.mark.parametrize(
    "options",
    [{}, {"kernels": "xla", "dtype": "bfloat16"}, {"kernels": "xla", "quantize": "int8"}],
    ids=str,
)
def test_our_own_verifier_passes(t5_folder, options):
    model = SpecDec.from_pretrained(t5_folder, "none", **options)
    source = model.tokenize(tiny.sentences(3))
    assert F.check_verifier(model.verifier, source, model.policy(num_beams=2)) is None
