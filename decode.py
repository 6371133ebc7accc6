"""The same as `specdec decode`."""

import sys

from specdec_jax.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "decode")
    main()
