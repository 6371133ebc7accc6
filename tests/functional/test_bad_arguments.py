"""What the model cannot read gives an error or a score that is not finite, on either kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from specdec_jax import SpecDec, SpecDecError
from specdec_jax import functional as F
from specdec_jax.kernels import XlaKernels, choose_kernels

POLICY = F.policy(start_token=0, end_tokens=tiny.END, max_new_tokens=6)


@pytest.fixture(scope="module", params=["best", "xla"])
def verifier(request):
    return tiny.model("bart", XlaKernels() if request.param == "xla" else choose_kernels())


def batch(*rows, width=48):
    ids = np.array([[*row, *[0] * (width - len(row))] for row in rows], np.int32)
    return F.Source(ids, np.array([len(row) for row in rows], np.int32))


def test_only_the_rows_that_the_model_can_read_get_scores(verifier):
    too_long = [3] * (tiny.POSITIONS + 1)
    source = batch([3, 4], [], [3, -1], [3, 1_000_000], too_long, [3, 4], [3, 4])
    target = batch(*[[5, 1]] * 5, too_long, [5, tiny.VOCAB])
    sums = jax.jit(F.score)(verifier, source, target, POLICY).sum(axis=1)
    assert sums[0] < 0 and sums[1] == 0 and not np.isfinite(sums[2:]).any()
    lengths = jax.jit(F.generate)(verifier, None, source, POLICY).lengths
    assert (np.asarray(lengths) > 0).tolist() == [True, False, False, False, False, True, True]


def test_what_shapes_and_settings_show_is_refused(verifier):
    source = batch([3, 4])
    with pytest.raises(SpecDecError, match="41 tokens, and the model only 40 positions"):
        F.score(verifier, source, batch([3] * 41), POLICY)
    with pytest.raises(SpecDecError, match="empty batch"):
        F.generate(verifier, None, jax.tree.map(lambda part: part[:0], source), POLICY)
    for changes, message in [({"start_token": 99}, "token 99"), ({"max_new_tokens": 41}, "40 pos")]:
        policy = dataclasses.replace(POLICY, rules=dataclasses.replace(POLICY.rules, **changes))
        with pytest.raises(SpecDecError, match=message):
            F.generate(verifier, None, source, policy)


def test_vmap_and_weights_that_were_cast_work_on_the_cpu_kernels():
    verifier, source = tiny.model("t5"), batch([3, 4], [5, 6, 7], width=4)
    verifier.screen = None
    expected = F.generate(verifier, None, source, POLICY).ids
    one_by_one = jax.tree.map(lambda part: part[:, None], source)
    mapped = jax.vmap(lambda source: F.generate(verifier, None, source, POLICY))(one_by_one)
    np.testing.assert_array_equal(mapped.ids[:, 0], expected)
    cast = jax.tree.map(lambda array: array.astype(jnp.bfloat16), verifier)
    scores = [F.score(each, source, source, POLICY) for each in (verifier, cast)]
    np.testing.assert_allclose(*scores, atol=0.3)


@pytest.fixture(scope="module")
def model(t5_folder):
    return SpecDec.from_pretrained(t5_folder, "none")


def test_a_temperature_may_be_computed_under_jit(model):
    source, key = model.tokenize(["w3 w4", "w5"]), jax.random.key(0)

    def sample(temperature):
        policy = model.policy(temperature=temperature, max_new_tokens=8)
        return F.generate(model.verifier, None, source, policy, key).ids

    np.testing.assert_array_equal(jax.jit(sample)(3.0), sample(jnp.float32(3.0)))
    with pytest.raises(SpecDecError, match="max_new_tokens is a traced value"):
        jax.jit(lambda cap: model.policy(max_new_tokens=cap))(5)


def test_settings_and_weights_that_cannot_work_are_refused(model):
    with pytest.raises(SpecDecError, match="token 99 in forced_bos_token_id"):
        model.generate("w3", generation_config={"forced_bos_token_id": 99})
    with pytest.raises(SpecDecError, match="holds NaN or infinity"):
        model.replace(verifier=jax.tree.map(lambda array: array * jnp.nan, model.verifier))
    with pytest.raises(SpecDecError, match="'output_attentions'; it is not supported"):
        model.generate("w3", output_attentions=True)


@pytest.mark.parametrize("axes", [("data",), ("model",), ("model", "data")])
def test_a_mesh_may_lack_an_axis(model, t5_folder, axes):
    on_mesh = SpecDec.from_pretrained(t5_folder, "none", mesh=jax.make_mesh((1,) * len(axes), axes))
    assert on_mesh.generate("w3 w4") == model.generate("w3 w4")
