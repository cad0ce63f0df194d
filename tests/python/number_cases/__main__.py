"""Records the digests on a GPU, with a kernel for each case."""

import json

from . import DIGESTS, SUITES, digests

recorded = {
    suite: {name: digests(suite, [name])[name] for name in cases}
    for suite, (_, cases) in SUITES.items()
}
DIGESTS.write_text(json.dumps(recorded, indent=0) + "\n")
