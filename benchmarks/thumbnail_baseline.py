"""`cig-audit harden`, held to the baseline that needs no training: the thumbnail and the text.

    python -m benchmarks.thumbnail_baseline AUDIT.toml --tuning FILE --against-steps 4 --out FOLDER

The thumbnail's weight is chosen as `harden` chooses it, among those above 0.
"""

import sys

from cig_audit.cli import main
from cig_audit.harden.measure import GRID

if __name__ == "__main__":
    GRID.update(student=(0,), mean=(0,), edges=(0,), thumbnail=tuple(filter(None, GRID["thumbnail"])))
    main(["harden", *sys.argv[1:], "--steps", "1"])
