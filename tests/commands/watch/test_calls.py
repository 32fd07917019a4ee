"""What is copied out of a program, and how it is judged. Here the judge's turn comes after the program's."""

import contextlib
import threading
import time
import warnings

import pytest
import torch
from torch import nn

from opvet._backends.worker.live import spool, tap, throttle
from opvet._backends.worker.live.watcher import Watcher
from opvet._commands.watch.calls import outcome_of, program_of
from opvet._program import dtypes


@pytest.fixture
def watching(tmp_path):
    """Gives the list that the messages are put in when the block has ended."""

    @contextlib.contextmanager
    def watching(every=None):
        messages = []
        watcher = Watcher(spool.Spool(str(tmp_path), lambda: True), "cpu", 0, every)
        watcher.start()
        try:
            yield messages
        finally:
            watcher.stop()
        for path in spool.waiting(str(tmp_path)):
            with spool.taken(path, dtypes.numpy_dtype) as message:
                messages.append(message)

    return watching


def verdicts(messages):
    found = {}
    for message in messages:
        if "results" in message:
            program = program_of(message)
            name = " ".join(op.partition(".")[2] for op in program.ops)
            found.setdefault(name, set()).add(str(outcome_of(program, message).verdict))
    return found


@contextlib.contextmanager
def kernel(name, function):
    """A fault for the length of a block, which ends before the reference runs."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, function, "CPU", allow_override=True)
    try:
        yield
    finally:
        library._destroy()


def test_an_in_place_call_has_its_gradient_judged(watching):
    def step():
        nn.Linear(3, 4)(torch.randn(5, 3)).relu_().sum().backward()

    with watching() as sound:
        step()
    with kernel("threshold_backward", lambda gradient, *_: gradient.clone()), watching() as faulty:
        step()
    assert verdicts(sound)["clone relu_ grad"] == {"ok"}
    assert [name for name, found in verdicts(faulty).items() if found != {"ok"}] == ["clone relu_ grad"]


def test_the_gradient_of_a_view_is_judged_as_the_calls_that_compute_it(watching):
    with kernel("slice_backward", lambda _, sizes, *__: torch.ones(sizes)), watching() as messages:
        torch.ones(6, requires_grad=True)[2:].sum().backward()
    assert verdicts(messages)["slice_backward"] == {"wrong"}


def test_a_first_call_that_is_never_differentiated_does_not_hide_its_gradient(watching):
    x = torch.randn(4, requires_grad=True)
    with watching(every=1000) as messages:
        x.tanh()
        for _ in range(2):
            x.tanh().sum().backward()
    assert verdicts(messages)["tanh grad"] == {"ok"}


def test_a_changed_input_is_wrong(watching):
    with kernel("neg", lambda x: x.mul_(-1).clone()), watching() as messages:
        torch.ones(3).neg()
    assert verdicts(messages)["neg"] == {"wrong"}


def test_what_a_program_does_behind_autograd_raises_no_alarm(watching):
    x, weight = torch.randn(2, 2, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    with watching() as messages:
        y = (x @ weight).exp()
        weight.data.clamp_(-0.1, 0.1)
        y.data.mul_(2)
        view = nn.Linear(4, 3)(x)
        early = (view + 1).sum()
        (y.sum() + early + view.mul_(3).sum()).backward()
    found = verdicts(messages)
    assert set().union(*found.values()) == {"ok"} and "sum grad" in found


def test_the_program_keeps_its_errors_transforms_and_resizable_tensors(watching):
    x, out = torch.randn(3, 3), torch.empty(0)
    gradients = torch.vmap(torch.func.grad(lambda row: (row.sin() * 2).sum()))
    with watching():
        torch.add(x, 1, out=out).resize_(100)
        with pytest.raises(IndexError):
            x[torch.tensor([9])]
        assert torch.equal(gradients(x), x.cos() * 2)
    with watching() as messages:
        x * 2
    assert verdicts(messages) == {"mul": {"ok"}}


def test_a_call_under_autocast_is_judged_as_it_was_cast(watching):
    x = torch.randn(5, 5)
    with watching() as messages, torch.autocast("cpu", torch.bfloat16):
        torch.linalg.multi_dot([x, x, x])  # autocast knows only the products inside it
    assert not tap.is_autocasting()
    found = verdicts(messages)
    assert "mm" in found and set().union(*found.values()) == {"ok"}


def test_a_fused_optimiser_may_round_its_betas_but_not_skip_its_step(watching):
    parameter, gradient, mean, square = torch.randn(50), torch.randn(50), torch.zeros(50), torch.zeros(50)
    state = [parameter], [gradient], [mean], [square], [], [torch.ones(())]
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    with watching() as messages:
        torch._fused_adam_(*state, **settings, amsgrad=False, maximize=False)
    call = messages[0]
    call["changed"]["3"] = ((1 - torch.tensor(0.999)) * gradient**2).numpy()  # as CUDA computes it
    assert verdicts([call]) == {"_fused_adam_": {"ok"}}
    del call["changed"]["0"]
    assert verdicts([call]) == {"_fused_adam_": {"wrong"}}


def test_an_accelerator_may_give_a_private_operator_a_meaning_of_its_own(watching):
    x = torch.randn(4, 4)
    with watching() as messages:
        torch._addmm_activation(x, x, x, use_gelu=True)
    call = {**messages[0], "results": [nn.functional.gelu(x + x @ x, approximate="tanh").numpy()]}
    assert verdicts([call]) == {"_addmm_activation": {"wrong"}}
    assert verdicts([{**call, "device": "cuda"}]) == {"_addmm_activation": {"undecided"}}


def test_only_the_rows_that_are_read_of_a_large_embedding_are_copied(watching):
    table = torch.randn(5000, 256)
    with watching() as messages:
        torch.embedding(table, torch.tensor([[4999, 3, 3]]))
    assert messages[0]["inputs"][0]["values"].shape == (2, 256)
    assert verdicts(messages) == {"embedding": {"ok"}}


def test_threads_are_watched(watching):
    with watching() as messages:
        thread = threading.Thread(target=torch.ones(3).erf)
        thread.start()
        thread.join()
    assert verdicts(messages)["erf"] == {"ok"}


def test_each_distinct_call_is_checked_and_repeats_are_sampled(watching):
    with watching(every=10) as messages:
        for size in [5] * 25 + list(range(100, 120)):
            torch.ones(size).exp()
    sizes = [message["results"][0].size for message in messages if message.get("op") == "aten.exp"]
    assert sizes == [5, 5, 5, *range(100, 120)]


def test_a_fault_that_needs_later_values_is_met_by_a_sample(watching):
    with kernel("cos", lambda x: (x + torch.pi / 2).sin() * (x < 3)), watching() as messages:
        for step in range(20):
            torch.full((4,), step / 2).cos()
    assert verdicts(messages)["cos"] == {"ok", "wrong"}


def is_in():
    torch.ones(2).abs()
    return torch._C._dispatch_tls_is_dispatch_key_included(tap._KEY)


@pytest.fixture
def no_free_calls(monkeypatch):
    monkeypatch.setattr(throttle, "_FREE_CALLS", 0)
    torch.compiler.reset()  # an earlier test may have compiled something


def test_it_stays_in_once_something_is_compiled(watching, no_free_calls):
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    with watching() as messages:
        assert all(is_in() for _ in range(20_000))
    assert verdicts(messages)["abs"] == {"ok"}


def test_it_steps_aside_from_a_stream_of_tiny_calls_and_comes_back(watching, no_free_calls):
    with watching() as messages:
        with torch.inference_mode():
            assert not all(is_in() for _ in range(100_000))
        assert any(time.sleep(0.01) or is_in() for _ in range(6000))
        torch.ones(2).lgamma()
    assert verdicts(messages)["lgamma"] == {"ok"} and messages[-1]["totals"]["aside"] > 0
    assert not is_in()
