"""A seeded slice of each suite, also on the portable plan and in the browser. ETWGPU_SEED picks others."""

import math
import os

import pytest
import torch

import etwgpu
from etwgpu import exporter, ops
from etwgpu.errors import Unsupported
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.methods.method import Method
from tests.browser import InBrowser
from tests.conformance import common

SEED = int(os.environ.get("ETWGPU_SEED", "0"))


def assert_slice_passes(suite, count, prefix="", seed=SEED):
    names = common.seeded_slice([name for name in suite.names() if name.startswith(prefix)], count, seed)
    results = {name: common.run_case(suite.run, name)[1] for name in names}
    assert len(results) == count and common.failures(results) == []


@pytest.fixture
def opinfo(monkeypatch):
    # Importing torch's test utilities freezes its backend flags for the rest of the process.
    with torch.backends.__allow_nonbracketed_mutation():
        from tests.conformance import opinfo

    monkeypatch.setattr(opinfo, "MOST", 4)
    return opinfo


@pytest.fixture
def webgpu_cases(monkeypatch):
    """Without the few cases at a real model's sizes, which take a software driver a minute."""
    from tests.conformance import webgpu_cases

    def is_small(case):
        return not case.heavy and sum(math.prod(getattr(x, "shape", x)) for x in case.inputs) < 20_000

    small = {name: pair for name, pair in webgpu_cases.cases().items() if is_small(pair[1])}
    monkeypatch.setattr(webgpu_cases, "cases", lambda: small)
    return webgpu_cases


def test_opinfo(opinfo):
    assert_slice_passes(opinfo.SUITE, 8)


def test_executorchs_operators():
    from tests.conformance import executorch_suite

    assert_slice_passes(executorch_suite.SUITE, 6, "operators.")


def test_executorchs_webgpu_cases(webgpu_cases):
    assert_slice_passes(webgpu_cases.SUITE, 8)


def test_the_portable_plan(opinfo, webgpu_cases, monkeypatch):
    monkeypatch.setenv("ETWGPU_PORTABLE", "1")
    target = get_device().target
    assert not (target.f16 or target.subgroup)
    assert_slice_passes(opinfo.SUITE, 4, seed=SEED + 1)
    assert_slice_passes(webgpu_cases.SUITE, 4, "ours", seed=SEED + 1)


def test_the_browsers_player(webgpu_cases, page, monkeypatch):
    monkeypatch.setattr(etwgpu, "load", lambda file: InBrowser(page, file, "portable"))
    assert_slice_passes(webgpu_cases.SUITE, 4, "ours", seed=SEED + 2)


def test_a_run_that_compares_nothing_fails():
    assert common.failures({}) and common.failures({"add": [(common.UNEXPORTABLE, "")]})


def crash(*args, **kwargs):
    raise KeyError("a bug of ours")


def refuse(*args, **kwargs):
    raise Unsupported("for no stated reason")


def repeat_the_first_answer(patch):
    run, answers = Method.run, []

    def stale(*call):
        answers.append(run(*call))
        return answers[0]

    patch.setattr(Method, "run", stale)


@pytest.mark.parametrize(
    ("damage", "remark"),
    [
        (lambda patch: patch.setattr(exporter.WgpuPartitioner, "partition", crash), "a bug of ours"),
        (lambda patch: patch.setitem(ops.LOWERINGS, "aten.sin.default", refuse), "for no stated reason"),
        (repeat_the_first_answer, "call 2"),
    ],
    ids=["a crash", "a refusal", "a stale answer"],
)
def test_a_fault_of_ours_fails_the_run(damage, remark, opinfo, monkeypatch):
    damage(monkeypatch)
    _, found, _ = common.run_case(opinfo.run, "sin float32")
    assert remark in "".join(common.failures({"sin": found}))
