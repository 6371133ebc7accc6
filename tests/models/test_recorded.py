"""Our arithmetic against results that tests/recorded/record.py took from transformers."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from specdec_jax import functional as F
from specdec_jax.kernels import choose_kernels
from specdec_jax.models.builder import Builder
from specdec_jax.models.importers import families, own
from specdec_jax.models.importers.checkpoint import Checkpoint

RECORDED = Path(__file__).parents[1] / "recorded"


def verifier_of(family):
    config, fetch = families.import_model(Checkpoint(str(RECORDED / family)))
    return families.build_model(Builder(fetch, choose_kernels()), config)[0]


def batch_of(ids):
    ids = jnp.asarray(ids, jnp.int32)
    return F.Source(ids, jnp.full(len(ids), ids.shape[1]))


@jax.jit
def logits_of(verifier, source, target):
    cache = verifier.new_cache(verifier.encode(source), source.lengths, target.ids.shape[1])
    return verifier.decode(cache, target.ids, F.Span.leading(target.lengths))[0].logits


@pytest.mark.parametrize("family", sorted(families._FAMILIES.keys() - {own.FAMILY}))
def test_each_family_gives_transformers_logits(family):
    recorded = safetensors.numpy.load_file(RECORDED / family / "recorded.safetensors")
    source, target = batch_of(recorded["source"]), batch_of(recorded["tokens"])
    logits = logits_of(verifier_of(family), source, target)
    np.testing.assert_allclose(logits, recorded["logits"], atol=1e-4)


@pytest.mark.parametrize("stopping", ["full", "likely", "never"])
def test_beam_search_stops_where_transformers_does(stopping):
    recorded = json.loads((RECORDED / "t5/early_stopping.json").read_text())
    policy = F.policy(start_token=0, early_stopping=stopping, **recorded["options"])
    source = batch_of(recorded["sources"])
    output = F.generate(verifier_of("t5"), None, source, policy)
    ids = [
        row[:length].tolist()
        for row, length in zip(*jax.device_get((output.ids, output.lengths)), strict=True)
    ]
    assert ids == recorded["outputs"][stopping]
