"""A load that cannot succeed says why, and changes nothing."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from mezzo.errors import UsageError
from tests.checkpoint.support import Holder, fingerprint, load, network, save, states, trained


class RandomState:
    def state_dict(self):
        return {"per_rank": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["per_rank"])


class Picky:
    """Changes itself in place, and only then finds out whether it likes the state."""

    def __init__(self, total, error=None):
        self.total = torch.tensor(total)
        self.error = error

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total.copy_(state["total"])
        if self.error and self.total == 1:
            raise self.error


def run(total):
    model, optimizer = trained()
    scheduler = lr_scheduler.StepLR(optimizer, total)
    return {"random": RandomState(), "model": model, "optimizer": optimizer, "scheduler": scheduler} | {
        "picky": Picky(total)
    }


def with_buffer(model, name, tensor):
    model[1].register_buffer(name, tensor)
    return model


def two_groups(model):
    return torch.optim.AdamW([{"params": model[0].parameters()}, {"params": model[1:].parameters()}])


MISMATCHES = {
    r"'model'.*checkpoint lacks '3\.weight', '3\.bias'": lambda live: {"model": network().append(nn.Linear(2, 2))},
    r"'model'.*model lacks '2\.weight', '2\.bias'": lambda live: {"model": network()[:2]},
    r"'0\.weight' is of shape \(4, 3\) in the checkpoint and \(5, 3\) in the model": lambda live: {"model": network(5)},
    r"'1\.running_mean' is float32 in the checkpoint and int32": lambda live: {
        "model": with_buffer(live["model"], "running_mean", torch.zeros(4, dtype=torch.int32))
    },
    r"size mismatch for 1\.running_var": lambda live: {
        "model": with_buffer(live["model"], "running_var", torch.ones(9))
    },
    "saved from AdamW, not SGD": lambda live: {"optimizer": torch.optim.SGD(live["model"].parameters())},
    "1 parameter groups and the optimiser has 2": lambda live: {"optimizer": two_groups(live["model"])},
    r"group 0 of the optimiser lacks '2\.weight'": lambda live: {
        "optimizer": torch.optim.AdamW(live["model"][:2].parameters())
    },
    r"of shape \(4, 3\) in the checkpoint and \(5, 3\) in the optimiser": lambda live: {"optimizer": trained(5)[1]},
    "saved from StepLR, not LinearLR": lambda live: {"scheduler": lr_scheduler.LinearLR(live["optimizer"])},
    "saved from Sequential, not Holder": lambda live: {"model": Holder()},
    "'epoch'.*saved as a plain value": lambda live: {"epoch": Holder()},
    "no 'optimiser'. Did you mean 'optimizer'. It holds 'random', 'model',": lambda live: {"optimiser": Holder()},
    "'picky'.*it raised KeyError: 'count'": lambda live: {"picky": Picky(2, KeyError("count"))},
    "'picky' from .*: Use 4 micro-batches.$": lambda live: {"picky": Picky(2, UsageError("Use 4 micro-batches."))},
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_a_mismatch_is_named_and_changes_nothing(tmp_path, message):
    save(tmp_path, **run(1), epoch=3)
    live = run(2)
    live |= MISMATCHES[message](live)
    before = states(*live.values())
    groups = live["optimizer"].param_groups
    with pytest.raises(UsageError, match=message):
        load(tmp_path, **live)
    assert states(*live.values()) == before
    assert live["optimizer"].param_groups is groups


def test_plain_pytorch_half_loads_a_mismatched_model():
    model = network()[:2]
    before = states(model)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict(network().state_dict())
    assert states(model) != before


def test_an_interrupted_load_changes_nothing(tmp_path):
    save(tmp_path, **run(1))
    live = run(2) | {"picky": Picky(2, KeyboardInterrupt())}
    before = states(*live.values())
    with pytest.raises(KeyboardInterrupt):
        load(tmp_path, **live)
    assert states(*live.values()) == before


def test_an_object_that_cannot_be_put_back_is_named(tmp_path):
    save(tmp_path, **run(1))
    live = run(2) | {"picky": Picky(1, ValueError("never"))}
    before = states(live["model"])
    with pytest.raises(UsageError, match="'picky' also refused its own earlier state"):
        load(tmp_path, **live)
    assert states(live["model"]) == before


def test_a_subset_loads_and_leaves_the_rest(tmp_path):
    source = run(1)
    model = network()
    save(tmp_path, **source, epoch=3)
    torch.rand(1)
    random_state = fingerprint(torch.get_rng_state())
    assert load(tmp_path, model=model) == {"epoch": 3}
    assert states(model) == states(source["model"])
    assert fingerprint(torch.get_rng_state()) == random_state


@pytest.mark.parametrize("call", [save, load])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": True}, "Unknown option 'trainable'. Did you mean 'trainable_only'"),
        ({"trainable_only": "no"}, "True or False"),
        ("trainable_only", "must be a dict"),
    ],
)
def test_wrong_options_are_refused(tmp_path, call, options, message):
    with pytest.raises(UsageError, match=message):
        call(tmp_path, model=network(), options=options)


@pytest.mark.parametrize("call", [save, load])
@pytest.mark.parametrize("path", ["", None, "a\0b"])
def test_wrong_paths_are_refused(call, path):
    with pytest.raises(UsageError, match="must name a folder"):
        call(path, epoch=1)


def test_an_empty_save_does_not_replace_a_checkpoint(tmp_path):
    save(tmp_path, epoch=1)
    with pytest.raises(UsageError, match="nothing to save"):
        save(tmp_path)
    assert load(tmp_path) == {"epoch": 1}
