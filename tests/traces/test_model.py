"""With a model: the tensor of each copy, and the pattern."""

import numpy as np
import pytest
from gguf import GGUFWriter

import gguf_profile
from gguf_profile.ops import Kind
from tests.support.acted import acted
from tests.support.imported import imported
from tests.support.traces import FORMATS, HOST, Script, amd_log


@pytest.fixture(scope="module")
def layered(tmp_path_factory):
    return gguf_profile.synthesize(tmp_path_factory.mktemp("layered") / "model.gguf", "64MiB", layers=8)


def written(folder, rows_by_name, blocks=1):
    writer = GGUFWriter(folder / "model.gguf", "llama")
    writer.add_block_count(blocks)
    for name, rows in rows_by_name.items():
        writer.add_tensor(name, np.zeros((rows, 512), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf_profile.read_model(folder / "model.gguf")


def named(run):
    data = run.dataset().isel(repeat=0)
    copies = data.kind.values == Kind.COPY
    pairs = zip(data.tensor.values[copies].tolist(), data.offset_in_tensor.values[copies].tolist(), strict=True)
    return [None if np.isnan(tensor) else (tensor, offset) for tensor, offset in pairs]


@pytest.mark.parametrize(
    ("options", "devices", "mapped_at"),
    [
        ({"pattern": "llama.cpp"}, 2, HOST),
        ({"pattern": "llama.cpp", "gpu_layers": 7, "tensor_split": "5,2"}, 2, HOST),
        ({"pattern": "llama.cpp", "load_mode": "none"}, 1, None),
        ({"pattern": "llama.cpp-2023"}, 2, HOST + 800),
        ({"pattern": "pytorch"}, 1, HOST),
        ({"pattern": "chunked", "chunk_size": 1 << 18}, 1, HOST),
    ],
)
def test_a_load_is_matched_and_every_copy_named(tmp_path, layered, options, devices, mapped_at):
    calls, tensors = acted(layered, mapped_at, devices=devices, **options)
    run = imported(tmp_path, amd_log(calls), model=layered.path)
    assert named(run) == tensors
    (match,) = run.summary.trace["patterns"]
    assert (match["options"], match["likeness"], match["departures"]) == (options, 1, [])
    assert run.summary.passes[0].file_bytes == run.summary.passes[0].bytes


def test_departures_are_told(tmp_path, layered):
    calls, tensors = acted(layered, pattern="llama.cpp")
    script = Script(first=9000)
    script.upload(script.malloc(12345), 12345, source=0x1000)
    run = imported(tmp_path, amd_log(calls[:-1] + script.calls), model=layered.path)
    assert named(run) == [*tensors[:-1], None]
    text = run.report(width=400)
    assert "nearest to --pattern llama.cpp, but device 0 has 1 copy (12.06 KiB) that the pattern lacks" in text
    assert "device 0 lacks 1 copy" in text
    assert run.summary.passes[0].file_bytes is None


def test_another_order_is_a_departure(tmp_path, layered):
    calls, _ = acted(layered, pattern="llama.cpp")
    calls[-2:] = calls[-2]._replace(args=calls[-1].args), calls[-1]._replace(args=calls[-2].args)
    (match,) = imported(tmp_path, amd_log(calls), model=layered.path).summary.trace["patterns"]
    assert match["departures"] == [f"device 0 makes its copies in another order, from copy {len(calls) - 3} on"]


def test_sizes_alone_name_only_the_tensors_that_they_settle(tmp_path):
    model = written(tmp_path, {f"blk.0.weight{index}": rows for index, rows in enumerate([3, 5, 5, 9])})
    calls, tensors = acted(model, pattern="pytorch")
    expected = [tensors[0], None, None, tensors[3]]
    assert named(imported(tmp_path, FORMATS["kineto cuda"](calls), model=model.path)) == expected


def test_experts_left_on_the_host_are_found(tmp_path):
    rows = {"attn_q": 3, "ffn_up_exps": 40}
    model = written(tmp_path, {f"blk.{block}.{name}.weight": rows[name] for block in range(6) for name in rows}, 6)
    options = {"pattern": "llama.cpp", "n_cpu_moe": 4}
    run = imported(tmp_path, amd_log(acted(model, **options)[0]), model=model.path)
    assert "matches --pattern llama.cpp --n-cpu-moe 4, copy for copy" in run.report()


def test_layers_that_could_be_any_are_not_named(tmp_path, layered):
    script = Script()
    for tensor in (tensor for tensor in layered.tensors if tensor.name.startswith("blk.3.")):
        script.upload(script.malloc(tensor.bytes), tensor.bytes, source=HOST + 8 + tensor.offset)
    assert set(named(imported(tmp_path, amd_log(script.calls), model=layered.path))) == {None}


def test_the_wrong_model_names_nothing(tmp_path, layered, model):
    run = imported(tmp_path, amd_log(acted(layered, pattern="llama.cpp")[0]), model=model.path)
    assert set(named(run)) == {None}
    assert "Check that --model names the model that was loaded" in run.report(width=200)
