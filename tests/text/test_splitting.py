"""Sentence splitting: quotations, languages, and a task that is typed before the text."""

import json

import pytest
import tiny

from specdec_jax import SpecDec, SpecDecError
from specdec_jax.text.sentences import joined, sentences_of
from specdec_jax.text.tasks import SentenceSplitter

GERMAN = (
    "Die Schule beginnt am 3. Oktober wieder. "
    "Wir brauchen ca. 20 Hefte bzw. Blöcke, ggf. auch Stifte."
)
SPEECH = "Oh no. |Not again. |My phone is dead. |Can I use yours? |I have to call. |Thanks."
MARKS = ['""', "''", "“”", "„“", "\u2018\u2019", "\u201a\u2018", "«»", "»«", "””", "()", "[]", "{}"]
MARKS += ["「」", "<>", ("« ", " »"), ('("', '")'), ('"', ""), ("", '"')]


def assert_cut_at_the_bars(marked, language=None):
    text = marked.replace("|", "")
    sentences, gaps = sentences_of(text, language)
    assert sentences == [part.strip() for part in marked.split("|")]
    assert joined(sentences, gaps) == text


@pytest.mark.parametrize(("opening", "closing"), MARKS)
def test_sentences_inside_quotation_marks_and_brackets_are_split(opening, closing):
    assert_cut_at_the_bars(f"{opening}{SPEECH}{closing}")
    assert_cut_at_the_bars(f"She sighed. |{opening}{SPEECH}{closing} |He nodded.")


@pytest.mark.parametrize(
    "marked",
    [
        'He said: "The train is late. |We must wait here." |Then he left.',
        '"It is late. |We must go. |Call a taxi," she said. |"Now."',
        "\"He told me: 'It's far too late. |Don't go there.' |So I stayed. |Was I wrong?\"",
        'She shouted "Stop! Come back right now!" and ran after him. |He stopped.',
        'He said: "Go. Now." |Then he left.',
        '"Go!" she said. |"Why?", he asked.',
        "The result (see Fig. 3. It is clear) holds. |We stop (for now). |Good.",
        "Er kaufte (wirklich!) Brot. |Dann ging er.",
        "The boys' toys broke. |The girls' toys did not.",
        "It was built in 1900.[1] |It burned down.",
        "«Иди!» — сказал он. |Я пошёл.",
        "“你好。|我很好。|我们明天再见。”",
        "彼は「行こう。」と言った。|私は行った。",
        '" ( ) "',
    ],
)
def test_an_inline_quotation_or_parenthesis_stays_in_its_sentence(marked):
    assert_cut_at_the_bars(marked)


def test_a_long_quotation_is_split_even_in_the_middle_of_a_sentence():
    assert_cut_at_the_bars(f'She wrote "{SPEECH} |I will pay you back tomorrow." and left.')


@pytest.mark.parametrize("code", ["de", "de_DE", "de-AT", "deu", "deu_Latn", "ger", "DE"])
def test_any_code_of_a_language_gives_its_rules(code):
    assert len(sentences_of(GERMAN, code)[0]) == 2 < len(sentences_of(GERMAN)[0])


@pytest.mark.parametrize("config", [{"source_lang": "de"}, {"src_lang": "deu_Latn"}], ids=str)
def test_the_tokenizers_own_language_is_the_default(tmp_path, config):
    (tiny.write_marian(tmp_path) / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = tiny.tokenizer_in(tmp_path, "Marian")
    assert len(tokenizer.splitter(None).split(GERMAN)[0]) == 2
    assert len(tokenizer.splitter("en").split(GERMAN)[0]) > 2


def test_any_model_takes_a_source_language_for_splitting(t5_folder):
    model = SpecDec.from_pretrained(t5_folder, "none")
    (whole,) = model.generate(GERMAN, split="sentences", source_lang="deu_Latn")
    parts = model.generate(sentences_of(GERMAN, "de")[0])
    assert whole.ids == parts[0].ids + parts[1].ids
    with pytest.raises(SpecDecError, match=r"no language tokens.*split='sentences'"):
        model.generate(GERMAN, source_lang="de")
    with pytest.raises(SpecDecError, match="takes a code such as de"):
        model.generate(GERMAN, split="sentences", source_lang="German")


@pytest.mark.parametrize(
    "task",
    [
        "translate English to French: ",
        "Translate from English into Brazilian Portuguese:",
        "Summarize: ",
        "GEC: ",
        ">>fra<< ",
        ">>cmn_Hans<< >>formal<< ",
        "<2de> ",
        "fix it: ",
        "deu_Latn ",
    ],
)
def test_every_sentence_gets_the_typed_task(task):
    splitter = SentenceSplitter(["fix it: ", "deu_Latn"], None)
    sentences, gaps = splitter.split(f" {task}It was late.  We left.\nBye.")
    assert sentences == [f"{task}It was late.", f"{task}We left.", f"{task}Bye."]
    assert gaps == [" ", "  ", "\n", ""]


def test_ordinary_words_are_no_task_and_a_later_task_takes_over():
    split = SentenceSplitter(["fix"], None).split
    assert split("Note: it was late. We left.")[0] == ["Note: it was late.", "We left."]
    assert split("fixing is hard. We left.")[0] == ["fixing is hard.", "We left."]
    assert split(">>fra<< Hi.\n>>spa<< Go. Now.")[0][1:] == [">>spa<< Go.", ">>spa<< Now."]
    assert split("summarize: ")[0] == ["summarize:"]


def test_the_checkpoints_own_prefix_is_repeated(tmp_path):
    config = {"task_specific_params": {"mine": {"prefix": "w9 w8 "}}}
    model = SpecDec.from_pretrained(tiny.write_t5(tmp_path, config=config), "none")
    typed = model.generate("w9 w8 w3 w4\nw5 w6", split="sentences")
    assert typed == model.generate("w3 w4\nw5 w6", split="sentences", prefix="w9 w8 ")
