"""Each private API and undocumented behaviour of torch in zero_core/_base. A failure here explains others."""

import re
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.ranks import DEVICE
from zero_core._base import modes, torch_autograd, torch_check, torch_distributed, torch_optim, torch_tensors
from zero_core._comm import communicator


def test_a_pre_hook_on_the_accumulator_takes_the_gradient_and_outlasts_freezing():
    param, seen = nn.Parameter(torch.ones(2), requires_grad=False), []
    node = torch_autograd.accumulator(param)
    node.register_prehook(lambda grads: seen.append(grads[0].tolist()) or (None,))
    param.requires_grad_(True)
    torch.autograd.grad((param * 2).sum(), param)
    (param * 3).sum().backward()
    assert seen == [[3, 3]] and param.grad is None and node.variable is param
    param.data = torch.zeros(2)
    assert torch_autograd.accumulator(param) is node
    param.data = param.data.double()
    assert torch_autograd.accumulator(param) is not node


def test_a_reentrant_segment_ends_inside_a_node_and_the_outer_backward_outside():
    ends = []

    def note(_):
        backward = torch_autograd.backward_id()
        torch_autograd.at_end_of_backward(lambda: ends.append((backward, torch_autograd.running_node() is not None)))

    def inner(x):
        if (y := x * 2).requires_grad:
            y.register_hook(note)
        return y

    (x := torch.ones(1, requires_grad=True)).register_hook(note)
    checkpoint(inner, x, use_reentrant=True).backward()
    assert [nested for _, nested in ends] == [True, False] and ends[0][0] != ends[1][0]
    assert torch_autograd.backward_id() == -1


def test_references_tell_a_new_gradient_from_one_that_is_shared():
    param, kept, found = nn.Parameter(torch.ones(3, 3)), [], []
    new, node = torch_autograd.references_of_new_gradients(), torch_autograd.accumulator(param)
    node.register_prehook(lambda grads: found.append(torch_autograd.references(grads) in new) or (None,))
    for keep in (lambda grad: None, lambda grad: grad, torch.Tensor.detach, lambda grad: grad._base):
        with param.register_hook(lambda grad, keep=keep: kept.append(keep(grad))):
            nn.functional.linear(torch.ones(2, 3), param).square().sum().backward()
    (torch.ones(3, 3, requires_grad=True).exp() + param).square().sum().backward()
    assert found == [True, False, False, False, False]


def test_references_refuse_a_gradient_that_is_not_the_size_of_its_memory():
    param, found = nn.Parameter(torch.ones(3, 3)), []
    node = torch_autograd.accumulator(param)
    node.register_prehook(lambda grads: found.append(torch_autograd.references(grads)) or (None,))
    torch.cat([param, torch.ones(99, 3)]).square().sum().backward()  # a slice would keep the rest alive
    param.sum().exp().backward()  # an expanded number cannot be added to
    assert found == [(), ()]


def test_internal_work_is_not_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        with modes.internal():
            assert torch_tensors.concatenated([torch.ones(1).half()] * 2).dtype == torch.float16
        assert torch.is_autocast_enabled("cpu")


def test_concatenating_one_tensor_copies_it_unless_it_has_its_memory_to_itself():
    whole = torch.arange(6.0).view(2, 3)
    assert torch_tensors.concatenated([whole.t(), whole[1]]).tolist() == [0, 3, 1, 4, 2, 5, 3, 4, 5]
    assert (
        torch_tensors.concatenated([whole]).data_ptr()
        == whole.data_ptr()
        != torch_tensors.concatenated([whole[0]]).data_ptr()
    )


@pytest.mark.ranks(2)
def test_collectives_are_launched_together():
    flats = [torch.full((2 * size,), float(dist.get_rank()), device=DEVICE) for size in (1, 2)]
    with torch_distributed.launched_together(dist.group.WORLD) as work:
        for flat in flats:
            communicator._all_gather(flat, flat.chunk(2)[dist.get_rank()].clone(), group=dist.group.WORLD)
    work.wait()
    assert [flat.tolist() for flat in flats] == [[0, 1], [0, 0, 1, 1]]


def test_saved_tensor_hooks_form_a_stack():
    pack, unpack = (lambda tensor: 5), (lambda saved: torch.full((1,), float(saved)))
    assert torch_autograd.active_saved_hooks() is None and torch_autograd.saved_hooks_allowed()
    torch_autograd.push_saved_hooks(pack, unpack)
    assert torch_autograd.active_saved_hooks() == (pack, unpack)
    out = (x := torch.ones(1, requires_grad=True)).exp()
    torch_autograd.pop_saved_hooks()
    out.backward()
    assert x.grad == 5


def test_part_of_a_storage_shares_memory_and_lives_as_long_as_its_tensors():
    flat = torch.zeros(8)
    storage = torch_tensors.own_storage(flat, 2, 4)
    view, alive = torch.empty(0).set_(storage), weakref.ref(storage)
    del storage
    view.fill_(1)
    assert flat.tolist() == [0, 0, 1, 1, 1, 1, 0, 0] and alive() is not None
    assert torch_tensors.storage_id(view) == torch_tensors.storage_id(view[1:]) != torch_tensors.storage_id(flat)
    assert torch_tensors.storage_id(flat.to_sparse()) == 0
    del view
    assert alive() is None


def test_internal_work_is_unseen_and_makes_ordinary_tensors():
    from torch.utils.flop_counter import FlopCounterMode

    with torch.inference_mode(), FlopCounterMode(display=False) as counter, torch.device("meta"), modes.internal():
        made = torch.ones(2, 2) @ torch.ones(2, 2, requires_grad=True)
    assert made.is_cpu and not made.is_inference() and not made.requires_grad and counter.get_total_flops() == 0


def test_renew_keeps_the_object_and_forgets_the_gradient_dtype():
    param = nn.Parameter(torch.ones(2, device="meta"))
    param.note, param.grad_dtype = "kept", None
    torch_tensors.renew(param, torch.zeros(2))
    assert (param.is_cpu, param.note, param.grad_dtype, torch_tensors.has_hooks(param)) == (
        True,
        "kept",
        torch.float32,
        False,
    )


def test_grad_of_passes_a_subclass_property():
    class Overriding(nn.Parameter):
        grad = property(lambda self: "overridden")

    (param := Overriding(torch.ones(1))).mul(3).backward()
    assert torch_tensors.grad_of(param) == 3


def test_the_sum_of_versions_takes_inference_tensors():
    with torch.inference_mode():
        frozen = torch.ones(1)
    assert torch_tensors.sum_of_versions([torch.ones(1).add_(1).add_(1), frozen]) == 2


def test_written_arguments():
    assert torch_tensors.written_arguments(torch.ops.aten.add_.Tensor) == ((0, "self"),)
    assert [name for _, name in torch_tensors.written_arguments(torch.ops.aten.add.out)] == ["out"]
    assert not torch_tensors.written_arguments(torch.ops.aten.view.default)


def test_replacing_the_step_keeps_hooks_and_schedulers_and_can_be_undone():
    optimizer, calls = torch.optim.SGD([param := nn.Parameter(torch.ones(1))], lr=1), []
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    before, bare = optimizer.step, torch_optim.bare_step(optimizer)
    step = torch_optim.with_step_hooks(optimizer, lambda: calls.append("ours") or bare())
    with torch_optim.replace_step(optimizer, step):
        param.grad = torch.ones(1)
        optimizer.step()
    assert calls == ["hook", "ours"] and param == 0 and schedule.optimizer._opt_called and optimizer.step is before


def test_a_file_saved_without_data_can_be_filled_in(tmp_path):
    with torch.serialization.skip_data():
        torch.save([torch.empty(3, dtype=torch.uint8)], path := tmp_path / "a.pt")
    with path.open("r+b") as file:
        file.seek(torch_tensors.offset_in_file(torch_tensors.load_outline(path)[0]))
        file.write(bytes([4, 5, 6]))
    assert torch.load(path)[0].tolist() == [4, 5, 6]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_raw_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_tensors.raw_stream(stream.device_index) == stream.cuda_stream


@pytest.mark.ranks(3)
def test_some_ranks_make_a_group_although_they_have_unequally_many():
    dist.new_group([0])
    parent = dist.new_group([0, 1])
    for _ in range(2 * (dist.get_rank() < 2)):
        group = torch_distributed.group_among(parent, [0, 1], timeout=timedelta(seconds=20), backend="gloo")
        dist.all_reduce(count := torch.ones(1), group=group)
        assert count == 2


def test_a_torch_that_lacks_a_private_api_is_refused_by_name(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    with pytest.raises(ImportError, match=r"needs torch._C._storage_Use_Count, which torch .* Install torch 2.11"):
        torch_check.check()


def test_every_use_of_torchs_compiled_module_is_checked():
    source = "".join(path.read_text() for path in Path(torch_check.__file__).parent.glob("*.py"))
    used = set(re.findall(r"\btorch\.(_C\.[\w.]+\w)", source)) - {"_C._cuda_getCurrentRawStream"}
    assert len(used) > 20 and [name for name in used if not name.startswith(tuple(torch_check.NEEDED))] == []
