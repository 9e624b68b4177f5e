import pytest
import torch
from torch import nn

LAYERS = {
    "two-way LSTM": lambda: nn.LSTM(6, 32, 2, bidirectional=True, batch_first=True),
    "projecting LSTM": lambda: nn.LSTM(6, 10, proj_size=3, bidirectional=True, batch_first=True),
    "GRU": lambda: nn.GRU(6, 300, dropout=0.5, num_layers=2, batch_first=True),
    "tanh": lambda: nn.RNN(6, 7, bias=False, bidirectional=True, batch_first=True),
    "ReLU": lambda: nn.RNN(6, 12, nonlinearity="relu", batch_first=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_follows_the_live_length_and_batch(name, check):
    sizes = [(1, 1), (3, 2), (2, 500 if "two-way" in name else 37)]
    runs = [(torch.randn(*size, 6),) for size in sizes]
    check(LAYERS[name]().eval(), torch.randn(2, 5, 6), dynamic=[(0, 1)], runs=runs)


def test_first_states_are_taken_with_time_first_or_no_batch(check):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(6, 8, proj_size=4)
            self.gru = nn.GRU(4, 5, bidirectional=True)

        def forward(self, x, h, c, g):
            y, last = self.lstm(x, (h, c))
            return last, self.gru(y[:, 1], g)

    check(Model(), torch.randn(7, 3, 6), torch.randn(1, 3, 4), torch.randn(1, 3, 8), torch.randn(2, 5))


def test_the_file_does_not_grow_with_the_length(export):
    model = nn.LSTM(4, 4)
    short, long = (len(export(model, torch.randn(length, 1, 4)).buffer) for length in (3, 300))
    assert long - short < 100
