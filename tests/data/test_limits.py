import os
import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from uavkernels.data.images import read_image, stated_size
from uavkernels.errors import InputError

from .test_formats import FIRST_FILES
from .writers import write_set

# The cap comes after the imports, and leaves no room for any of the files.
UNDER_A_CAP = """
import resource, sys
from pathlib import Path
from uavkernels.data.images import read_image
from uavkernels.data.splits import DataSet
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 50 * 2**20,) * 2)
for path in map(Path, sys.argv[1:]):
    try:
        read_image(path) if path.is_file() else DataSet(path).read("train")
    except ValueError as error:
        print(error)
"""


def png_that_claims(path, side):
    Image.new("RGB", (8, 8)).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    return path


def test_the_largest_dota_scene_is_within_the_limit_and_pillows_own_is_kept(tmp_path):
    before = Image.MAX_IMAGE_PIXELS
    assert stated_size(png_that_claims(tmp_path / "a.png", 20_000)) == (20_000, 20_000)
    with pytest.raises(InputError, match=r"b\.png: 40000x40000 is over the limit"):
        read_image(png_that_claims(tmp_path / "b.png", 40_000))
    assert before == Image.MAX_IMAGE_PIXELS


def test_files_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    files = {**FIRST_FILES, "coco": "annotations/instances_train.json"}
    for layout, name in files.items():
        os.truncate(write_set(tmp_path / layout, layout) / name, 3 << 30)
    paths = [png_that_claims(tmp_path / "a.png", 10**6), *(tmp_path / layout for layout in files)]
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True
    )
    assert (done.stdout.count("the limit"), done.stderr) == (len(paths), "")
