"""`etwgpu inspect` shows the compiler's work."""

import json

import torch

from etwgpu import cli


class Stream(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.zeros(8, 16))
        self.register_buffer("cache", torch.zeros(8, 16))

    def forward(self, x, at):
        self.window.copy_(self.window.roll(1, 0))
        self.cache[at] = x
        return (x @ self.cache.T).softmax(-1) @ self.window


def test_it_prints_each_pass_and_the_shaders_and_names_a_copied_state(export, tmp_path, capsys):
    export(Stream(), (torch.ones(2, 16), torch.arange(2))).save(path := tmp_path / "stream.pte")
    cli.main(["inspect", str(path), "--ir", "--shaders", "--json"])
    method = json.loads(capsys.readouterr().out)["methods"]["forward"]
    passes = {part["title"].split()[-1]: part["text"] for part in method["ir"]}
    assert passes["lower"].count("= Matmul(") == 2 and passes["multiply_integers"] == "no change"
    assert "= Attention(" in passes["recover_attention"] and "Matmul" not in passes["recover_attention"]
    assert " overwrites " in passes["place_writes"] and "at call: " in passes["merge"]
    assert method["shaders"] and all("fn main(" in part["text"] for part in method["shaders"])
    assert [name.split()[0] for name in method["copied_states"]] == ["window"]
    cli.main(["inspect", str(path)])
    text = capsys.readouterr().out
    assert "Copied at each call  window" in text and "fn main" not in text
