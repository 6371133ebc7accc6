"""The same as `specdec train`."""

import sys

from specdec_jax.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
