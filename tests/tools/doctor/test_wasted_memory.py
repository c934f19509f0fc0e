import pytest
import torch
from torch import nn

from tests.tools.doctor.support import BF16, FP32, assert_silent, every_optimizer_form, figure, lines_marked

WIDTH = 160


def train(dtype, autocast, width=WIDTH, form=None):
    layer = nn.Linear(width, width, bias=False, dtype=dtype)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01, **form or {})
    x = torch.randn(2, width, dtype=dtype, requires_grad=True).tanh()
    with torch.autocast("cpu", BF16, enabled=autocast):
        loss = layer(x).tanh().sum()
    loss.backward()
    optimizer.step()  # blamed


@every_optimizer_form
def test_autocast_over_fp32_state_gets_a_note_with_the_bytes_by_purpose(form):
    report = assert_silent(train, FP32, True, WIDTH, form)
    [note] = report.findings
    assert (note.kind, note.severity, [note.line]) == ("wasted-memory", "note", lines_marked(train, "blamed"))
    for purpose, size in {", weights": 4, "copies of weights": 2, "gradients": 4, "optimiser state": 8}.items():
        assert figure(f"{purpose} # KiB", note.message) == size * WIDTH**2 / 1024
    assert "no fault and 1 note" in str(report)


@pytest.mark.parametrize(
    "arguments", [(FP32, False), (BF16, False, 256), (FP32, True, 16)], ids=["all fp32", "all bf16", "tiny"]
)
def test_no_note_where_there_is_little_to_save(arguments):
    assert not assert_silent(train, *arguments).findings
