"""Parallel text for a verifier: its pairs, the vocabulary learned from them, and their shards."""

import hashlib
import itertools
import json
import warnings
from collections.abc import Iterator

import numpy as np
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from specdec_jax.data import rows
from specdec_jax.data.paths import Path, local_copy, write_whole
from specdec_jax.decoding.pretrained import Conventions
from specdec_jax.errors import require
from specdec_jax.models.checkpoint import Checkpoint
from specdec_jax.models.families import load_tokenizer
from specdec_jax.options import TaskOptions
from specdec_jax.training.kinds import VerifierConfig
from specdec_jax.training.records import Manifest, shard_path
from specdec_jax.training.shards import Sentence, Shard, write_shard

START, END = 0, 1  # in a learned vocabulary
_SHARD_LINES = 4096


def pairs(config: VerifierConfig) -> Iterator[tuple[str, str]]:
    """Each source and its output as text, without the pairs that have a blank side."""
    if config.distilled:
        return filter(all, _distilled(config.distilled))
    sources, targets = config.rows, rows.Rows(config.target or config.input, config.target_field)
    require(
        sources.repeatable and targets.repeatable,
        "a verifier reads its text more than once, so give --input and --target as files",
    )
    return filter(all, rows.pairs(sources, targets))


def _distilled(folder: Path) -> Iterator[tuple[str, str]]:
    """As text, so that the student needs neither the teacher's vocabulary nor its prefix."""
    manifest = Manifest.read(folder)
    decode = load_tokenizer(Checkpoint(manifest.model)).decode
    for shard in (Shard(Path(local_copy(path))) for path in manifest.paths(folder)):
        for source, output in zip(shard.sources(), shard.outputs(), strict=True):
            text = decode(source.tolist()).removeprefix(manifest.prefix)
            yield text.strip(), decode(output.tolist()).strip()


def survey(config: VerifierConfig) -> tuple[str, int]:
    """A digest of the pairs, and the number of shards that they fill."""
    digest, count = hashlib.sha256(), 0
    for pair in pairs(config):
        digest.update(json.dumps(pair).encode())
        count += 1
    require(count >= 2, f"training needs at least 2 pairs of lines, and got {count}")
    return digest.hexdigest()[:16], -(-count // _SHARD_LINES)


def learn_vocabulary(config: VerifierConfig, path: Path) -> None:
    """Byte-pair merges over both sides. It starts from bytes, so no character is unknown."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", END)])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=config.vocab_size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(itertools.chain.from_iterable(pairs(config)), trainer)
    write_whole(path, tokenizer.to_str().encode())


def write_shards(config: VerifierConfig, model: Conventions, folder: Path) -> None:
    options, tokenizer = config.decoding, model.tokenizer
    rules, encode = model.rules(options), model.encoder(options)
    usual = [] if tokenizer.languages else tokenizer.frame(TaskOptions())[0]
    frame = list(rules.forced_first[:1]) or usual, list(rules.end_tokens[:1])
    texts, cut = pairs(config), 0
    for number, part in enumerate(iter(lambda: list(itertools.islice(texts, _SHARD_LINES)), [])):
        if shard_path(folder, number).exists():
            continue
        sentences = []
        for source, target in part:
            sides = encode(source), tokenizer.encode_target(target, rules.max_new_tokens, frame)
            cut += any(side.truncated for side in sides)
            sentences.append(Sentence.of_ids(*(np.array(side.ids, np.int32) for side in sides)))
        write_shard(shard_path(folder, number), sentences)
    if cut:
        warnings.warn(f"{cut} pairs were cut to fit the model", stacklevel=2)
