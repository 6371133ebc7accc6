"""`specdec compile` in a process of its own, on a small model unless the flags name another."""

import functools
import json
import shlex
import tempfile
from pathlib import Path

from processes import started

# One layer on each side, since the compiler's time grows with their number. No mesh divides the
# vocabulary.
VOCAB, WIDTH = 8001, 256
MODEL = {"model_type": "t5", "d_model": WIDTH, "d_kv": 64, "num_heads": 4, "d_ff": 512}
MODEL |= {"num_layers": 1, "vocab_size": VOCAB, "decoder_start_token_id": 0, "eos_token_id": 1}
SMALL = "--dtype bfloat16 --max-source-tokens 64 --training-tokens 32"


@functools.cache
def compiled(flags):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        report = Path(folder, "report.json")
        with started(
            "compile", "--model", folder, "--json", report, *shlex.split(flags)
        ) as process:
            out, err = process.communicate()
        assert report.exists(), err
        return json.loads(report.read_text()) | {"status": process.returncode, "out": out}
