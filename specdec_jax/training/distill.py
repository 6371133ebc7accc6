"""Decodes the training sources greedily, keeping the verifier's states as it goes."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from specdec_jax.decoding.batching import batch_rows, batches
from specdec_jax.decoding.engine import Engine, outputs
from specdec_jax.decoding.loop import Policy
from specdec_jax.decoding.rules import Rules
from specdec_jax.drafters.protocol import NO_GUESS, Progress
from specdec_jax.errors import require
from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.protocol import Source, Verifier
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.training.corpus import Corpus, Sentence, write_shard

# A shard closes at this many source tokens: about half a minute of work, and 100 MB, for t5-small.
# Resuming finds shards by number, so a change here needs a new format version.
_SHARD_TOKENS = 32_768


@flax.struct.dataclass
class Recording:
    """Both have unit RMS, so float16 holds them."""

    memory: Array  # [B, S, width]
    states: Array  # [B, slots, 2 * width]


@flax.struct.dataclass
class Recorder:
    """Sits in the drafter's seat to see the states; computing them again would double the cost."""

    block_size = max_block_size = 0

    def start(self, verifier: Verifier, source: Source, memory: Array, slots: int) -> Recording:
        states = jnp.zeros((len(memory), slots, 2 * memory.shape[2]), jnp.float16)
        return Recording(unit_rms(memory).astype(jnp.float16), states)

    def draft(self, verifier: Verifier, state: Recording, progress: Progress, k: int) -> Array:
        return jnp.full((len(progress.cursor), k), NO_GUESS)

    def observe(
        self, state: Recording, states: Array, before: Progress, after: Progress
    ) -> Recording:
        places = state.states.at[jnp.arange(len(states)), before.cursor]
        return Recording(state.memory, places.set(states[:, 0].astype(jnp.float16)))


def distill(
    verifier: EncoderDecoder,
    rules: Rules,
    sources: Sequence[Sequence[int]],
    batch_size: int,
    folder: Path,
) -> Corpus:
    """Writes the shards that `folder` lacks."""
    folder.mkdir(exist_ok=True)
    engine, rows = Engine(verifier, Recorder()), batch_rows(len(sources), batch_size)
    # In order of length, so that a batch holds sources of one size.
    shards: dict[Path, list[Sequence[int]]] = {}
    tokens = 0
    for source in sorted(sources, key=len):
        shards.setdefault(folder / f"{tokens // _SHARD_TOKENS:05}.safetensors", []).append(source)
        tokens += len(source)
    missing = {path: shard for path, shard in shards.items() if not path.exists()}
    lengths = [len(source) for shard in missing.values() for source in shard]
    _check_room(folder, lengths, verifier.config.width, rules.max_new_tokens)
    done = len(sources) - len(lengths)
    with tqdm(desc="distilling", total=len(sources), initial=done, unit="line") as bar:
        for path, shard in missing.items():
            sentences = []
            for indices, batch in batches(shard, rows):
                state = engine.finish(batch, Policy(rules))
                recording = jax.device_get(state.drafter)
                for row, (index, decoded) in enumerate(zip(indices, outputs(state), strict=False)):
                    sentences.append(
                        Sentence(
                            source=np.array(shard[index], np.int32),
                            memory=recording.memory[row, : len(shard[index])].copy(),
                            output=np.array(decoded.ids, np.int32),
                            states=recording.states[row, : len(decoded.ids)].copy(),
                        )
                    )
                bar.update(len(indices))
            write_shard(path, sentences)
    return Corpus(list(shards), rules.start_token)


def _check_room(folder: Path, lengths: list[int], width: int, cap: int) -> None:
    """Guesses that an output is as long as its source, up to the cap."""
    needed = sum(length + 2 * min(length, cap) for length in lengths) * width * 2
    free = shutil.disk_usage(folder).free
    require(
        needed <= free,
        f"distilling needs about {needed / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB is "
        "free; use fewer lines or another disk",
    )
