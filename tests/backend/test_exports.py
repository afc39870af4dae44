import collections
import re

import pytest

from torchsparse3d.backend import _native
from torchsparse3d.backend._fingerprint import sources_of


@pytest.mark.skipif(not _native.SOURCES.is_dir(), reason="an installed copy has no sources")
@pytest.mark.parametrize("module", ["cpu", "cuda"])
def test_no_kernel_hides_another_of_its_name(module):
    files = collections.defaultdict(set)
    for path in sources_of(module):
        for name in re.findall(r"^TS3D_EXPORT\((\w+)\);", path.read_text(), re.MULTILINE):
            files[name].add(path.name)
    assert files and not {name: found for name, found in files.items() if len(found) > 1}
