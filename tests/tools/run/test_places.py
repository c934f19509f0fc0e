import json
from pathlib import Path

import pytest
import torch

import mezzo
from mezzo.tools.script.places import Owner, owner_of, short_path

MEZZO = Path(mezzo.__file__).parent
FILES = {
    "a script": ("/project/train.py", Owner.USER),
    "a folder named torch": ("/project/torch/train.py", Owner.USER),
    "a notebook cell": ("<ipython-input-3-abc>", Owner.USER),
    "site-packages": ("/env/site-packages/models/layers.py", Owner.LIBRARY),
    "dist-packages": ("/env/dist-packages/torchvision/ops.py", Owner.LIBRARY),
    "a recipe": (str(MEZZO / "recipes" / "gpt.py"), Owner.LIBRARY),
    "PyTorch": (torch.__file__, Owner.TORCH),
    "the standard library": (json.__file__, Owner.PLUMBING),
    "a frozen module": ("<frozen runpy>", Owner.PLUMBING),
    "mezzo": (mezzo.__file__, Owner.PLUMBING),
    "the command": ("/env/bin/mezzo", Owner.PLUMBING),
}


@pytest.mark.parametrize(("file", "owner"), FILES.values(), ids=FILES)
def test_whose_code_a_file_is(file, owner):
    assert owner_of(file) is owner


def test_paths_are_shortened_to_their_package_or_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Path(short_path(str(tmp_path / "env/site-packages/models/layers.py"))) == Path("models/layers.py")
    assert Path(short_path(str(tmp_path / "job/train.py"))) == Path("job/train.py")
    assert Path(short_path(mezzo.__file__)) == Path("mezzo/__init__.py")
    assert short_path(str(tmp_path.parent / "other.py")) == str(tmp_path.parent / "other.py")
