"""`python -m lesion.core.cli` does what `lesion` does."""

import sys

from lesion.core.cli import main

sys.exit(main())
