"""The reference takes the recurrent calls of `torch.nn`, and none whose shapes only the CPU lets by."""

from dataclasses import replace

import pytest
import torch

from opvet._dialects import aten
from opvet._dialects.aten.record import record
from opvet._errors import InvalidProgram
from opvet._program import Recipe, edits

LAYERS = [
    torch.nn.LSTM(3, 4),
    torch.nn.LSTM(3, 4, 2, bias=False, batch_first=True, bidirectional=True, proj_size=2),
    torch.nn.LSTM(3, 4, 2, proj_size=2),
    torch.nn.GRU(3, 4, 2, bidirectional=True),
    torch.nn.RNN(3, 4, nonlinearity="relu"),
]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("shape", [(5, 2, 3), (5, 3)])
def test_a_layer_of_torch_nn_has_a_reference(layer, shape):
    x = torch.ones(shape)
    program = record(lambda x: layer(x)[0], (x,)).program
    (result,) = aten.evaluate(program).values.values()
    torch.testing.assert_close(torch.from_numpy(result.data).float(), layer(x)[0].detach())


def test_a_state_that_would_be_broadcast_is_refused():
    layer, states = LAYERS[0], (torch.ones(1, 2, 4), torch.ones(1, 2, 4))
    program = record(lambda x, h, c: layer(x, (h, c))[0], (torch.ones(5, 2, 3), *states)).program
    name = program.nodes[0].args["hx"][1].name
    narrow = replace(program.inputs[name], shape=(1, 1, 4), data=Recipe())
    with pytest.raises(InvalidProgram, match="another batch"):
        aten.evaluate(edits.with_inputs(program, {name: narrow}))
