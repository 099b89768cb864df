"""Brings the listing of what is public, and the API reference, up to date with the code."""

import argparse
import sys

from tests.api import listing, reference

parser = argparse.ArgumentParser(prog="python -m tests.api", description=__doc__)
parser.add_argument(
    "--allow-breaking", action="store_true", help="also drop or change what was pinned"
)
options = parser.parse_args()

new = listing.current()
breaking, additions = listing.compare(listing.PATH.read_text(), new)
if breaking and not options.allow_breaking:
    sys.exit(listing.explain_breaking(breaking))
reference.PATH.write_text(reference.current())
listing.PATH.write_text(new)
print("\n".join(breaking + additions) or "The public names are as they were.")
