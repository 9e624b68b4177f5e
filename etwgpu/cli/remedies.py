"""What a user can do about an op that does not run on the GPU."""

# By a phrase of the reason.
_REMEDIES = {
    "float64": "Export with narrow_f64=True, to compute float64 in float32 on the GPU.",
    "block list": "Take {op} out of the export's block list.",
    "allow list": "Add {op} to the export's allow list.",
    "no GPU lowering": "Define {op} with etwgpu.custom, or pass --import with the module that does.",
    "eval mode": "Call model.eval() before the export.",
    "sparse": "Make sparse tensors dense before the export.",
    "must be a fixed number": "Pass that argument of {op} as a Python number, and not from a tensor.",
    "buffers": "Use a device with higher limits, smaller inputs, or quantized weights.",
}


def remedy(op: str, reason: str) -> str | None:
    return next((text.format(op=op) for phrase, text in _REMEDIES.items() if phrase in reason), None)
