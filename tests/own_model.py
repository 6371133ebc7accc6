"""A verifier with only the required members, as a user would write one, and models around it."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from specdec_jax import SpecDec

START, END, VOCAB, CAP, FEATURES = 0, 1, 30, 20, 3


@flax.struct.dataclass
class Shifter:
    """Writes its source's tokens again, with each 5 as `five`, and then the end token.

    A source of features has the token of each position in its first feature.
    """

    five: jax.Array
    vocab_size = VOCAB

    def encode(self, source):
        ids = source.ids if source.ids.ndim == 2 else source.ids[:, :, 0].astype(jnp.int32)
        is_real = jnp.arange(ids.shape[1]) < source.lengths[:, None]
        return {"ids": jnp.where(is_real, jnp.where(ids == 5, self.five, ids), END)}

    def new_cache(self, memory, source_lengths, slots):
        return memory["ids"]

    def decode(self, cache, tokens, span):
        positions = span.positions(tokens.shape[1])
        wanted = jnp.take_along_axis(cache, positions, axis=1, mode="fill", fill_value=END)
        return 4 * jax.nn.one_hot(wanted, self.vocab_size), cache


class Letters:
    def encode(self, text):
        return [ord(letter) - ord("a") + 2 for letter in text]

    def decode(self, ids):
        return "".join(chr(token - 2 + ord("a")) for token in ids)


def model_of(verifier=None, tokenizer=None, **keywords):
    verifier = Shifter(jnp.int32(6)) if verifier is None else verifier
    return SpecDec.from_parts(
        verifier, tokenizer, start_token=START, end_tokens=END, max_new_tokens=CAP, **keywords
    )


def with_letters():
    return model_of(tokenizer=Letters())


def smaller():
    return Shifter(jnp.int32(7))


def expected(source):
    return [*(6 if token == 5 else token for token in source), END][:CAP]


def sources(count, longest=40):
    random = np.random.default_rng(0)
    return [random.integers(2, 28, random.integers(1, longest)).tolist() for _ in range(count)]


def features_of(source):
    return np.repeat(np.array(source, np.float64)[:, None], FEATURES, axis=1)


TASK = "translate: "


@flax.struct.dataclass
class ForgetfulTranslator(Shifter):
    """Writes the text after the task again, but stops after the first full stop."""

    vocab_size = 128

    def encode(self, source):
        ids = super().encode(source)["ids"][:, len(TASK) :]
        is_stop = ids == ord(".")
        return {"ids": jnp.where(jnp.cumsum(is_stop, axis=1) > is_stop, END, ids)}


class Ascii:
    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()


def translator():
    verifier = ForgetfulTranslator(jnp.int32(6))
    return SpecDec.from_parts(verifier, Ascii(), start_token=0, end_tokens=END, max_new_tokens=60)
