import enum
import json
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mezzo.checkpoint import manifest, tensor_files
from mezzo.errors import UsageError
from tests.checkpoint.support import Holder, fingerprint, load, network, read_manifest, save, shard_files

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|experimental|prototype|invariant checks)")

GRID = torch.arange(24.0).reshape(4, 6)
WAVE = torch.complex(GRID, -GRID)

VALUES = {
    "json": lambda: {"a": [1, 2.5, None, True, "é\ud800"], "tensor": "a string, not a tag", "": {}},
    "floats": lambda: [
        float("inf"),
        -float("inf"),
        float("nan"),
        -0.0,
        5e-324,
        1.0,
        complex(1, float("inf")),
    ],
    "big ints": lambda: [2**53 + 1, -(2**128), 10**5000],
    "keys": lambda: {2: "int", "2": "str", (1, "a"): GRID, None: 0, 1.5: b"x", "\ud800": GRID + 1},
    "clashing paths": lambda: {"a/b": GRID, "a": {"b": GRID + 1}, 1: GRID + 2, "1": GRID + 3},
    "containers": lambda: [(1, (2,)), {1, 2}, frozenset("a"), deque([1], 3), torch.Size([2, 3])],
    "mappings": lambda: [Counter([3, 3, 7]), OrderedDict(b=1, a=2), defaultdict(list, a=[1])],
    "state_dict": lambda: network().state_dict(),
    "bytes": lambda: [b"", bytes(range(256))],
    "torch": lambda: [torch.bfloat16, torch.device("cuda", 1)],
    "numpy scalars": lambda: [np.float64(0.1), np.float16(3), np.int8(-1), np.bool_(True), np.str_("a")],
    "numpy arrays": lambda: [GRID.numpy().T, np.array(1), np.empty((0, 2)), np.arange(3, dtype=">u4")],
    "numpy generators": lambda: [np.random.RandomState(0).get_state(), np.random.PCG64(0).state],
    "views": lambda: [GRID.T, GRID[1:, ::2], GRID[0, 1], GRID[:1, 0], GRID[0].expand(3, 6), GRID[:0]],
    "dtypes": lambda: [GRID.to(dtype) for dtype in (*tensor_files.DTYPES, torch.float8_e4m3fnuz)],
    "complex": lambda: [WAVE, WAVE.conj(), WAVE.conj().imag, WAVE.cdouble().T, WAVE.chalf(), WAVE[0, 1]],
    "uncoalesced": lambda: torch.sparse_coo_tensor([[2, 0, 2]], GRID[:3], (5, 6)),
    "sparse": lambda: [GRID.to_sparse(), (0 * GRID).to_sparse(), GRID.to_sparse_csc(), GRID.to_sparse_bsr(2)],
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_values_come_back_exactly(tmp_path, make):
    value = make()
    holder = Holder()
    save(tmp_path, plain=value, held=Holder(value))
    loaded = load(tmp_path, held=holder)
    assert list(loaded) == ["plain"]
    assert fingerprint(loaded["plain"]) == fingerprint(holder.state) == fingerprint(value)


class Phase(enum.IntEnum):
    WARM = 1


class Tagged(torch.Tensor):
    pass


def cycle():
    items = []
    items.append(items)
    return items


REFUSED = {
    "object": object,
    "function": lambda: print,
    "int subclass": lambda: Phase.WARM,
    "namedtuple": lambda: namedtuple("Point", "x")(1),
    "nested module": network,
    "object array": lambda: np.array([None]),
    "meta tensor": lambda: torch.empty(2, device="meta"),
    "tensor subclass": lambda: GRID.as_subclass(Tagged),
    "nested tensor": lambda: torch.nested.nested_tensor([GRID, GRID[:1]]),
    "cycle": cycle,
}


@pytest.mark.parametrize("make", REFUSED.values(), ids=REFUSED)
def test_anything_else_is_refused_by_key_before_writing(tmp_path, make):
    with pytest.raises(UsageError, match="Cannot save 'extra/log/1"):
        save(tmp_path / "run", model=network(), extra={"log": [0, make()]})
    assert not (tmp_path / "run").exists()


def test_tied_tensors_are_stored_once_and_come_back_tied(tmp_path):
    save(tmp_path, a=GRID, b=[GRID.detach()], transposed=GRID.T)
    assert list(read_manifest(tmp_path)["tensors"]) == ["a", "transposed"]
    loaded = load(tmp_path)
    assert loaded["a"] is loaded["b"][0]


def test_loaded_values_do_not_depend_on_the_files(tmp_path):
    save(tmp_path, grid=GRID)
    loaded = load(tmp_path)["grid"]
    [shard] = shard_files(tmp_path)
    with shard.open("r+b") as file:
        file.write(bytes(shard.stat().st_size))
    assert torch.equal(loaded, GRID)


def test_files_are_plain_safetensors_and_strict_json(tmp_path):
    save(tmp_path, best=float("inf"), grid=GRID, __metadata__=GRID + 1)
    [shard] = shard_files(tmp_path)
    assert set(tmp_path.iterdir()) == {shard, tmp_path / manifest.NAME}
    assert torch.equal(load_file(shard)["grid"], GRID)
    json.loads((tmp_path / manifest.NAME).read_text(), parse_constant=pytest.fail)
