"""`python -m optlab_jax` is `optlab`."""

import sys

from optlab_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
