"""From parallel text to a saved verifier, new or fine-tuned."""

import functools

from specdec_jax import hosts
from specdec_jax.data.tokenizer import Tokenizer
from specdec_jax.decoding.generation_config import Defaults, read_defaults
from specdec_jax.decoding.pretrained import Conventions
from specdec_jax.decoding.programs import keep_compiled_code
from specdec_jax.decoding.rules import Rules
from specdec_jax.errors import require
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.builder import Builder, Fetch
from specdec_jax.models.checkpoint import Checkpoint
from specdec_jax.models.families import build_model, import_model, load_tokenizer
from specdec_jax.sharding import Layout, make_mesh
from specdec_jax.training import parallel, records, verifier
from specdec_jax.training.checkpoints import has_checkpoint
from specdec_jax.training.corpus import Corpus
from specdec_jax.training.kinds import VerifierConfig
from specdec_jax.training.records import RUN, shard_path
from specdec_jax.training.stream import Stream
from specdec_jax.training.trainer import fit
from specdec_jax.training.update import Updater

_DATA = "pairs"


def train_verifier(config: VerifierConfig) -> str:
    """Gives a summary."""
    folder, data = config.output, config.output / _DATA
    require(
        has_checkpoint(folder) or not (folder / "config.json").exists(),
        f"{folder} holds a finished model with no checkpoints to train on from; "
        "give --output a new folder, and name this one in --model",
    )
    layout = Layout(make_mesh(config.mesh), over_data=config.shard_weights)
    digest, shards = parallel.survey(config)
    settings = config.settings | {"input": digest}
    records.check(folder, RUN, settings)
    keep_compiled_code()
    checkpoint = Checkpoint(config.model) if config.model else None
    conventions, fetch = _imported(checkpoint) if checkpoint else _new(config, settings)
    start_token = conventions.rules(config.decoding).start_token
    build = Builder(fetch, XlaKernels(), "float32", layout, verifier.VOCAB_MULTIPLE)
    model, identity = build_model(build, conventions.config)
    if checkpoint:
        checkpoint.warn_of_unread()
    settings |= vars(identity)
    records.check(folder, RUN, settings)

    def prepare() -> None:
        records.write(folder, RUN, settings)
        data.mkdir(exist_ok=True)
        if not all(path.exists() for path in paths):
            parallel.write_shards(config, conventions, data)

    paths = [shard_path(data, number) for number in range(shards)]
    hosts.once(prepare)
    corpus = Corpus(paths, model.vocab_size, start_token, config.seed)
    updater = Updater(config, layout, model, functools.partial(verifier.loss, config), None)
    judge = verifier.Judge(config, conventions, corpus)
    state = fit(config, updater, Stream(corpus, config, layout), judge.consider, bool(config.model))
    return (
        f"trained on {corpus.lines} pairs for {state.steps} steps ({state.seconds / 60:.1f} min); "
        f"the best model's loss is {judge.best:.3f} on {len(corpus.held_out)} held-out pairs\n"
        f"decode with --model {folder}; the folders inside it are needed only to train on"
    )


def _imported(checkpoint: Checkpoint) -> tuple[Conventions, Fetch]:
    tokenizer, defaults = load_tokenizer(checkpoint), read_defaults(checkpoint)
    shape, fetch = import_model(checkpoint)
    return Conventions(checkpoint.name, shape, tokenizer, defaults), fetch


def _new(config: VerifierConfig, settings: dict[str, object]) -> tuple[Conventions, Fetch]:
    folder = config.output

    def learn() -> None:
        if not (folder / "tokenizer.json").exists():
            records.write(folder, RUN, settings)
            parallel.learn_vocabulary(config, folder / "tokenizer.json")

    hosts.once(learn)
    tokenizer = Tokenizer(str(folder), "", {"tokenizer.json": folder / "tokenizer.json"}.get)
    shape, fetch = verifier.new_model(config, tokenizer.size)
    rules = Rules(config.positions, start_token=parallel.START, end_tokens=(parallel.END,))
    return Conventions(str(folder), shape, tokenizer, Defaults(rules, {})), fetch
