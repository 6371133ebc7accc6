"""`datasets.Dataset.map` over a function that uses a model."""

import pytest
import tiny

from specdec_jax import SpecDec

pytestmark = pytest.mark.reference


def test_the_result_is_cached_until_the_weights_change(tmp_path):
    import datasets

    texts = tiny.sentences(5)
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(tmp_path / "data")
    data = datasets.load_from_disk(tmp_path / "data")

    def mapped(seed):
        model = SpecDec.from_pretrained(tiny.write_t5(tmp_path / "model", seed))

        def decode(batch):
            return {"output": [result.text for result in model.generate(batch["text"])]}

        outputs = list(data.map(decode, batched=True)["output"])
        has_decoded = model.last_choice is not None
        assert outputs == [result.text for result in model.generate(data["text"])]
        return has_decoded

    assert [mapped(seed) for seed in (0, 0, 1)] == [True, False, True]
