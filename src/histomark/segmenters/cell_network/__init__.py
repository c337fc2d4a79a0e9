"""The small network that finds and classes cells on H&E and on DAB IHC, and its weights."""

import os

# A tile's layers take hundreds of megabytes, and torch gets those a tenth sooner in huge pages.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
