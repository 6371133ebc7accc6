import copy
import dataclasses
import html.parser
import pickle

import pytest
import tiny

from specdec_jax import SpecDec
from specdec_jax.result import trace_of
from specdec_jax.text.trace import Step, Steps, Trace, as_html

HOSTILE = '</p><script>alert("x")</script> & <img src=x>'


class Page(html.parser.HTMLParser):
    """The tags, and the text under each."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else "", data))


def test_steps_part_accepted_rejected_and_own_tokens():
    drafts = {0: [5, 9, 9], 2: [-1, -1, -1], 3: [8, 3, 4], 7: [1, 6, 6]}
    counts = [2, 0, 1, 4, 0, 0, 0, 1]
    steps = Trace("", [5, 6, 7, 8, 3, 4, 2, 1], Steps(counts, drafts), None).steps()
    expected = [([5], [9, 9], [6]), ([], [], [7]), ([8, 3, 4], [], [2]), ([1], [], [])]
    assert list(steps) == [Step(*step) for step in expected]


@pytest.mark.parametrize("options", [{}, {"beta": 5, "tau": 5}], ids=str)
def test_a_trace_accounts_for_every_token_and_step(t5_folder, trained, options):
    model = SpecDec.from_pretrained(t5_folder, trained)
    results = model.generate(tiny.sentences(20), batch_size=4, block_size=4, **options)
    for result in results:
        steps = list(trace_of(result).steps())
        assert [token for step in steps for token in step.accepted + step.own] == result.ids
        assert len(steps) == result.steps
        assert all(len(step.accepted + step.rejected) == 4 for step in steps if step.own)


def test_the_page_stands_alone_and_counts_what_was_decoded(cli, t5_folder, trained, tmp_path):
    (tmp_path / "source").write_text(f"w3 w4 {HOSTILE}\n\nw9 w8 w7\n")
    flags = ["--drafter", trained, "--input", tmp_path / "source", "--trace", tmp_path / "page"]
    _, out, err = cli("decode", "--model", t5_folder, *flags)
    page = Page((tmp_path / "page").read_text())
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert ("p", f"1. w3 w4 {HOSTILE}") in page.texts
    assert ("p", "3. w9 w8 w7") in page.texts
    shown = " ".join(text for tag, text in page.texts if tag in ("ins", "b"))
    assert [word for word in shown.replace("<", " ").split() if word in tiny.WORDS] == out.split()
    caption = next(text for tag, text in page.texts if tag == "caption")
    assert caption.rpartition(": ")[2] in err


def test_outputs_and_drafts_are_escaped_too(tmp_path):
    tokenizer = tiny.byte_tokenizer(tmp_path)
    ids = tokenizer.encode_source(HOSTILE, 99).ids
    trace = Trace("", ids, Steps([len(ids)], [ids[:-1] + ids]), tokenizer)
    page = Page(as_html(trace))
    assert "script" not in page.tags
    assert {("ins", HOSTILE[:-1]), ("del", HOSTILE), ("b", ">")} <= set(page.texts)


def test_a_result_shows_its_trace_and_is_still_plain_data(t5_folder):
    result, blank = SpecDec.from_pretrained(t5_folder).generate(["w3 w4", ""])
    assert "tokens per step" in result._repr_html_()
    assert blank._repr_html_() is None
    assert vars(result) == dataclasses.asdict(result)
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result
    assert len(pickle.dumps(result)) < 500
