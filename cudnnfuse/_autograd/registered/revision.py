"""A number that changes whenever the ops' decomposition or the reserve's layout may have.

torch.compile's disk caches key on a graph's text, not on the code behind its ops, and would replay
an earlier release's idea of them. So both graphs that get cached carry this number.
"""

import zlib
from importlib import resources

from ... import _problem

REVISION = zlib.crc32(
    b"".join(
        file.read_bytes()
        for folder in (resources.files(_problem), resources.files(__package__))
        for file in sorted(folder.iterdir(), key=str)
        if file.name.endswith(".py")
    )
)
