import torch

WIDTHS = (1, 63, 64, 65, 255, 256, 257)
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-20, 14.0, -46.0, 90.0, -700.0, 3e4, 1e15]
SPECIAL += [torch.inf, -torch.inf, torch.nan]


def floats():
    """Ordinary numbers of many sizes, and those that formulas get wrong."""
    return torch.cat([torch.tensor(SPECIAL), torch.randn(200) * torch.logspace(-3, 1.5, 200)])


def distinct(*shape):
    """Values that expose a wrong index."""
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


def integers(*shape, dtype=torch.float32):
    """Few different values, so that there are ties, and so that sums are exact."""
    return torch.randint(-4, 5, shape).to(dtype)
