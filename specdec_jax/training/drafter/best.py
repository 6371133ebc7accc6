"""Measures a run's candidates on its held-out lines, and keeps the best as its drafter."""

import dataclasses
from collections.abc import Callable

from flax import nnx

from specdec_jax.drafters.card import Card, holds_drafter
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.drafters.storage import build_drafter, export_weights, save_drafter
from specdec_jax.models.batch import Batch
from specdec_jax.options.training import DrafterConfig
from specdec_jax.runtime import hosts
from specdec_jax.runtime.pretrained import Pretrained
from specdec_jax.training.data.corpus import Corpus
from specdec_jax.training.data.teacher import Teacher
from specdec_jax.training.drafter.replay import Acceptance, replay

_TREE_SIZE = 31  # by which a run that trains a tree head alone is measured


class BestDrafter:
    def __init__(
        self,
        config: DrafterConfig,
        card: Card,
        model: Pretrained,
        corpus: Corpus,
        width: int,
        with_states: Callable[[Batch], Batch],
    ):
        """`width` is that of the states that are stored."""
        self._folder, self._card, self._verifier = config.output, card, model.verifier
        self._sentences, self._start_token, self._width = corpus.held_out, corpus.start_token, width
        self.tree_size = _TREE_SIZE if config.trained_part == "tree" else 0
        self._with_states = with_states
        if config.num_beams > 1:  # in exact mode drafts must match greedy's output, not the beam's
            greedy = dataclasses.replace(config.decoding, num_beams=1)
            sources = [sentence.source.tolist() for sentence in corpus.held_out]
            decoded = Teacher(model, greedy, width, None, len(sources)).decode(sources)
            self._sentences = [sentence for _, sentence in decoded]
        saved = holds_drafter(self._folder) and Card.read(self._folder).tokens_per_step
        self.best = saved or 0.0

    def consider(self, network: nnx.Module) -> Acceptance:
        """Measures the drafter as it would be saved, and saves it unless a better one is there."""
        weights = export_weights(network)
        acceptance = self.measure(build_drafter(self._card, weights, self._verifier))
        if hosts.highest(acceptance.tokens_per_step >= self.best):
            self.best = acceptance.tokens_per_step
            card = dataclasses.replace(self._card, tokens_per_step=self.best)
            hosts.once(lambda: save_drafter(self._folder, card, weights))
        return acceptance

    def measure(self, drafter: Drafter) -> Acceptance:
        data = self._sentences, self._start_token, self._width
        return replay(drafter, self._verifier, *data, self.tree_size, self._with_states)
