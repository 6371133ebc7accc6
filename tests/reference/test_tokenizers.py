"""Our ids and text against transformers', for each kind of tokenizer, however it was saved.

SPECDEC_TRANSFORMERS_4 names a folder that holds that release, as from `pip install --target`.
"""

import os
import subprocess
import sys

import pytest
import saved_tokenizers
from saved_tokenizers import CASES, KINDS, LINES

from specdec_jax import SpecDecError
from specdec_jax.options.decoding import TaskOptions
from specdec_jax.text.tokenizer import Tokenizer

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore:.*sacremoses")]

OLDER = os.environ.get("SPECDEC_TRANSFORMERS_4")
TEXTS = [*LINES, "the  house . a dog , it ' s home", "the COVID-19 house <tag> runs", "a<tag>dog"]
TEXTS += ["the house </s> a dog", "ﬁne\tZoë"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    saved_tokenizers.write_sources(folder)
    return folder


@pytest.fixture(scope="module", params=[4, 5])
def saved(request, sources, tmp_path_factory):
    if request.param == 4 and not OLDER:
        pytest.skip("SPECDEC_TRANSFORMERS_4 is not set")
    folder = tmp_path_factory.mktemp("saved")
    environment = os.environ | ({"PYTHONPATH": OLDER} if request.param == 4 else {})
    command = [sys.executable, saved_tokenizers.__file__, sources, folder]
    subprocess.run(command, env=environment, check=True)
    return folder


def assert_same(folder):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = Tokenizer.read("saved", "", {path.name: path for path in folder.iterdir()}.get)
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert ours.encode_source(text, 999, ours.frame(TaskOptions())).ids == ids, text
        # transformers drops the unknown token, and keeps the languages of a new M2M100.
        known = [i for i in ids if i != theirs.unk_token_id and not ours.is_language(i)]
        assert ours.decode(known) == theirs.decode(known, skip_special_tokens=True), text


@pytest.mark.parametrize(("kind", "variant"), CASES)
def test_as_transformers_saved_it(saved, kind, variant):
    assert_same(saved / f"{kind}-{variant}")


@pytest.mark.parametrize("kind", sorted({*KINDS} - {"Nllb"}))
def test_with_no_tokenizer_json(sources, kind):
    assert_same(sources / kind)


def test_nllb_is_refused_if_no_file_numbers_its_languages(sources):
    with pytest.raises(SpecDecError, match=r"has no tokenizer\.json"):
        assert_same(sources / "Nllb")
