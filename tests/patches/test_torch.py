"""Each test fails if torch changes what one of kdhpc's patches relies on."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import sympy
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention

from kdhpc.patches import torch as patches


@pytest.fixture(autouse=True)
def compiler():
    patches.configure_compiler()  # torch refuses a setting that it does not know
    yield
    patches.reset_compiler()


def test_graphs_are_counted_until_they_are_forgotten():
    double, before = torch.compile(lambda rows: 2 * rows, backend="eager", dynamic=True), patches.traced_graphs()
    for shape in (3, 3), (5, 7):  # equal sizes in the first call are not compiled in
        double(torch.ones(shape))
    assert patches.traced_graphs() == before + 1
    patches.reset_compiler()
    double(torch.ones(3, 3))
    assert patches.traced_graphs() == before + 2


def test_a_fixed_width_is_compiled_in_and_the_number_of_rows_is_not():
    total = torch.compile(lambda rows: patches.with_fixed_width(rows).sum(1), backend="eager", dynamic=True)
    before, counts = patches.traced_graphs(), []
    for shape in (3, 8), (5, 8), (5, 9):
        total(torch.ones(shape))
        counts.append(patches.traced_graphs() - before)
    assert counts == [1, 1, 2]


def test_inductor_counts_its_graphs_under_the_names_that_are_read():
    from torch._inductor import codecache

    source, before = inspect.getsource(codecache), patches.generated_graphs()
    for outcome in "hit", "miss", "bypass":
        assert f'counters["inductor"]["fxgraph_cache_{outcome}"] += 1' in source
        codecache.counters["inductor"][f"fxgraph_cache_{outcome}"] += 1
    assert patches.generated_graphs() == before + 3


def test_a_failing_backend_and_too_many_graphs_raise_a_compiler_error():
    def broken(graph, inputs):
        raise OSError("no C compiler")

    with pytest.raises(patches.compiler_errors()):
        torch.compile(lambda rows: rows + 1, backend=broken)(torch.ones(2))
    double = torch.compile(lambda rows: 2 * rows, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=1), pytest.raises(patches.compiler_errors()):
        double(torch.ones(2))
        double(torch.ones(2).long())


def test_another_thread_sees_that_the_main_one_compiles():
    seen = []
    with ThreadPoolExecutor(1) as other:

        def backend(graph, inputs):
            seen.append(other.submit(patches.main_thread_is_compiling).result())
            return graph

        torch.compile(lambda rows: rows + 1, backend=backend)(torch.ones(2))
        assert seen == [True] and not other.submit(patches.main_thread_is_compiling).result()


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_an_assignment_after_flex_attention_is_kept():
    module = torch.nn.Module()

    def layer(states):
        module.before = states + 1
        output = flex_attention(states, states, states)
        module.after = output + 1
        return output

    output = torch.compile(layer, backend="eager", fullgraph=True)(torch.randn(1, 1, 128, 16))
    assert torch.equal(module.after, output + 1)


def test_sums_of_varying_length_always_use_the_cascade():
    from torch._inductor.codegen.cpp import CppKernel

    source = inspect.getsource(CppKernel)
    assert all(f"self.{name}" in source for name in ("need_use_acc_helper(", "call_ranges", "reduction_depth"))
    kernel = SimpleNamespace(call_ranges=(8, sympy.Symbol("tokens")), reduction_depth=1)
    assert CppKernel.need_use_acc_helper(kernel, "sum", torch.float32, False)


def test_the_cpu_flash_kernel_gives_the_log_sum_exp_and_takes_it_back():
    query, key, value = states = [torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(3)]
    scores, direction = 0.3 * query @ key.mT, torch.randn(1, 2, 5, 8)
    expected = scores.softmax(-1) @ value
    output, lse = patches.cpu_flash_attention(query, key, value, scale=0.3)
    gradients = patches.cpu_flash_attention_backward(direction, *states, output, lse, 0.0, False, scale=0.3)
    torch.testing.assert_close((output, lse), (expected, scores.logsumexp(-1)))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, states, direction))


def test_the_cudnn_calls_fit_their_signatures():
    from kdhpc.model import kernels

    with FakeTensorMode():
        query, key = (torch.empty(1, heads, 256, 64, dtype=torch.bfloat16, device="cuda") for heads in (4, 2))
        output, lse = kernels._call(query, key, key, True, 0.1)
        gradients = kernels._call_backward((output, query, key, key, output), lse, True, 0.1)
    assert lse.shape == (1, 4, 256, 1) and [each.shape for each in gradients] == [query.shape, key.shape, key.shape]


def test_the_fp8_product_fits_its_signature():
    rows, weight = (torch.empty(count, 64, dtype=torch.float8_e4m3fn, device="meta") for count in (50, 32))
    product = patches.scaled_matmul(rows, weight, *(torch.empty(count, 1, device="meta") for count in (50, 32)))
    assert (product.shape, product.dtype) == ((50, 32), torch.bfloat16)


def test_the_allocator_reads_the_setting():
    patches.use_expandable_segments()
    with pytest.raises((RuntimeError, ValueError), match="True"):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:perhaps")


def test_a_copy_runs_on_other_weights_and_calls_no_hook():
    model, calls = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False)), []
    model[0].register_forward_pre_hook(lambda *_: calls.append("before"))
    model.register_forward_hook(lambda *_: calls.append("after"))
    copy = patches.copy_without_hooks(model, {id(model[0].weight): torch.nn.Parameter(torch.tensor([[2.0, 3.0]]))})
    assert copy(torch.ones(2)).item() == 5 and not calls
    assert model(torch.ones(2)).item() != 5 and calls == ["before", "after"]
