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


def as_json(capsys, *arguments):
    cli.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_it_counts_the_dispatches_of_a_profile_and_suggests_remedies(export, tmp_path, capsys):
    def model(x):
        y = torch.special.i0(x @ x.T).softmax(-1)
        return y * torch.arange(64, dtype=torch.float64).cos().float(), y.relu()

    export(model, torch.ones(64, 512), block=["aten.relu"]).save(path := tmp_path / "model.pte")
    method = as_json(capsys, "inspect", path)["methods"]["forward"]
    assert method["dispatches"] == len(as_json(capsys, "profile", path, "--calls", 1)["kernels"])
    assert len(method["remedies"]) == 3
    assert all(word in " ".join(method["remedies"]) for word in ("narrow_f64=True", "etwgpu.custom", "block"))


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
