"""What PyTorch can do on a GPU, and not here."""

from tilesim._call import call_site
from tilesim._findings import Unsupported, unsupported
from tilesim._tally import count


def refusal(what: str) -> Unsupported:
    count("unsupported")
    return unsupported(what, call_site())
