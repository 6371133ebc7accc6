"""Saves a tokenizer of each kind, with whichever release of transformers is first on the path.

`python saved_tokenizers.py SOURCES OUT` reads the folders that `write_sources` made. Those hold
what the published checkpoints hold: SentencePiece models, and no file that transformers derives.
"""

import io
import json
import shutil
import sys
from pathlib import Path

import sentencepiece

LINES = ["the small house stands by the river.", "a dog runs home, doesn't it?", "Zoë has 3 hats"]
LINES += ["la petite maison près de la rivière", "un chien court", "quelle heure est-il ?"]
ADDED = ["COVID-19", "<tag>"]
HUB = {"T5": "google-t5/t5-small", "Bart": "facebook/bart-base"}
KINDS = ["T5", "Bart", "ByT5", "Marian", "M2M100", "MBart", "MBart50", "Nllb"]
CASES = [(kind, variant) for kind in KINDS for variant in ("plain", "added")]
CASES += [("T5", "not-legacy"), ("T5", "spaces-kept"), ("Bart", "spaces-cleaned")]
SETTINGS = {
    "not-legacy": {"legacy": False, "from_slow": True},
    "spaces-kept": {"clean_up_tokenization_spaces": False},
    "spaces-cleaned": {"clean_up_tokenization_spaces": True},
}


def write_sources(root):
    from huggingface_hub import hf_hub_download

    files = {"T5": ["spiece.model"], "Bart": ["vocab.json", "merges.txt"], "ByT5": []}
    for kind in KINDS:
        folder = root / kind
        folder.mkdir()
        config = {"tokenizer_class": f"{kind}Tokenizer"}
        if kind == "Nllb":
            config["additional_special_tokens"] = ["deu_Latn", "eng_Latn"]
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        if kind in files:
            for name in files[kind]:
                shutil.copy(hf_hub_download(HUB[kind], name), folder / name)
            continue
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(LINES * 9), model_writer=model, vocab_size=90, minloglevel=2,
            num_threads=1,
            hard_vocab_limit=False, model_type="bpe" if kind in ("Nllb", "M2M100") else "unigram",
        )  # fmt: skip
        for name in (
            ["source.spm", "target.spm"] if kind == "Marian" else ["sentencepiece.bpe.model"]
        ):
            (folder / name).write_bytes(model.getvalue())
        if kind in ("Marian", "M2M100"):
            loaded = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
            pieces = [
                "<s>",
                "<pad>",
                "</s>",
                "<unk>",
                *map(loaded.id_to_piece, range(3, len(loaded))),
            ]
            (folder / "vocab.json").write_text(json.dumps({p: n for n, p in enumerate(pieces)}))


def save_all(sources, out):
    import transformers

    for kind, variant in CASES:
        source = HUB.get(kind, sources / kind)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **SETTINGS.get(variant, {}))
        if variant == "added":
            tokenizer.add_tokens(ADDED)
        tokenizer.save_pretrained(out / f"{kind}-{variant}")


if __name__ == "__main__":
    save_all(*map(Path, sys.argv[1:]))
