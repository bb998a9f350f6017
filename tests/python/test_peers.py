"""The side-by-side benchmark's own parts: if they are wrong, so is every figure that it prints."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

from peers import cases, comparison, namespace, report
from peers.libraries.base import READ, WRITE, ListNode, Setup
from peers.memory import HostMemory
from peers.processes import MeasurementError, Sample
from peers.reference import Reference
from peers.values import load_values


class Pool:
    def __init__(self, workload, rank):
        self.rank = rank
        memory, size = HostMemory(), workload.region_bytes(rank)
        self.base = memory.allocate(size * workload.case.regions)
        self.reference = Reference(workload, rank, memory, [self.base + i * size for i in range(workload.case.regions)])


def copy(fragments, sender, receiver):
    for source, destination, length in zip(*(each.tolist() for each in vars(fragments).values()), strict=True):
        ctypes.memmove(receiver.base + destination, sender.base + source, length)


@pytest.mark.parametrize("data", ["random", "normal"])
@pytest.mark.parametrize(("context_tp", "generation_tp"), [(1, 1), (4, 2)])
def test_the_lists_deliver_what_the_reference_expects(context_tp, generation_tp, data):
    case = cases.Case("", layers=2, context_tp=context_tp, generation_tp=generation_tp)
    workload = cases.Workload(case, (9,), data=data)
    request = workload.request(0, 1)
    senders = [Pool(workload, rank) for rank in workload.case.ranks(cases.CONTEXT)]
    receiver = Pool(workload, workload.case.ranks(cases.GENERATION)[-1])
    receiver.reference.poison()
    for sender in senders:
        sender.reference.write_source()
        if sender.rank.shared_heads(receiver.rank):
            assert receiver.reference.count_wrong_bytes(request) > 0
            copy(cases.fragments_between(workload, request, sender.rank, receiver.rank), sender, receiver)
    assert receiver.reference.count_wrong_bytes(request) == 0

    assert receiver.reference.count_wrong_bytes(cases.Request(request.source[::-1], request.destination)) > 0
    spare = min(set(range(workload.pool_blocks)) - set(request.destination))
    ctypes.memset(receiver.base + spare * len(receiver.rank.heads) * workload.case.head_bytes, 0, 3)
    assert receiver.reference.count_wrong_bytes(request) == 3


def test_cells_take_a_dump_in_the_order_of_tokens_and_heads(tmp_path):
    dump = (numpy.arange(2 * 2 * 5 * 3 * 8, dtype=numpy.uint16) << 4).reshape(2, 2, 5, 3, 8)
    numpy.save(tmp_path / "cache.npy", dump)
    case = cases.Case("", layers=3, heads=2, cell_bytes=32, block_size=4)
    workload = cases.Workload(case, (6,), data=str(tmp_path / "cache.npy"))
    pool = Pool(workload, case.ranks(cases.CONTEXT)[0])
    pool.reference.write_source()
    words = HostMemory().read(pool.base, case.regions * workload.region_bytes(pool.rank))
    found = words.view(numpy.uint16).reshape(3, 2, -1, case.heads, case.block_size, 16).swapaxes(3, 4)
    for layer, part in numpy.ndindex(3, 2):
        values = found[layer, part].ravel()
        assert numpy.array_equal(values & 0xFFF0, numpy.resize(dump[layer % 2, part], values.size))
    cells = found.reshape(-1, 16)
    assert len(numpy.unique(cells, axis=0)) == len(cells)


@pytest.mark.parametrize(
    ("array", "phrase"),
    [
        (numpy.zeros((1, 1, 2, 2, 2), numpy.float32), "not bf16"),
        (numpy.zeros((8, 8), numpy.uint16), "its shape"),
        (numpy.zeros((1, 1, 1, 1, 7), numpy.uint16), "fewer than 8"),
    ],
)
def test_a_wrong_dump_is_refused(tmp_path, array, phrase):
    path = tmp_path / "cache.npy"
    numpy.save(path, array)
    with pytest.raises(ValueError, match=phrase):
        load_values(str(path))
    for contents in (path.read_bytes()[:-1], b"", b"some text, and no array"):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="dump_cache"):
            load_values(str(path))


def test_only_fragments_adjacent_on_both_sides_merge():
    workload = cases.Workload(cases.Case("", layers=1, parts=1, heads=1, block_size=1), (4,))
    request = cases.Request(numpy.array([1, 3, 0, 2]), numpy.array([4, 1, 3, 0]))
    found = cases.fragments_between(workload, request, *(workload.case.ranks(s)[0] for s in ("context", "generation")))
    assert [each.tolist() for each in vars(found).values()] == [[0, 512], [768, 0], [512, 512]]


def test_a_trace_skips_known_prefixes_and_names_a_bad_line(tmp_path):
    rows = [{"input_length": 1100, "hash_ids": [0, 1, 2]}, {"input_length": 1100, "hash_ids": [0, 3, 4]}]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert cases.workload_for("trace", 1 << 30, trace).request_blocks == (69, 37)
    trace.write_text(trace.read_text() + "{}\n")
    with pytest.raises(ValueError, match="line 3"):
        cases.workload_for("trace", 1 << 30, trace)


class FakeRunner:
    def __init__(self, name, workload, rates):
        self.setup = Setup("nixl", name, ListNode, tuple(rates))
        self.workload, self.rates = workload, rates

    def connect(self):
        pass

    def describe(self):
        return {}

    def warm_up(self, operation, share):
        return self.sample(operation, share, 1)[0].seconds

    def sample(self, operation, share, count):
        if self.rates[operation] is None:
            raise MeasurementError("7 bytes were wrong")
        size = self.workload.blocks(0, share) * self.workload.case.block_bytes
        return [Sample(size, size / self.rates[operation] / 1e9)] * count


def test_a_library_gets_its_best_figure_in_bounded_time_and_keeps_its_failures():
    workload = cases.workload_for("llama", 1 << 30, None)
    runners = [FakeRunner("a", workload, {READ: 0.1, WRITE: 0.2}), FakeRunner("b", workload, {READ: None})]
    libraries = comparison.compare(runners, workload, rounds=3, sample_seconds=0.5)
    best = libraries["nixl"]
    assert (best["setup"], best["operation"], best["shortened"]) == ("a", WRITE, True)
    assert best["gb_per_s"] == pytest.approx(0.2)
    assert len(best["samples_us"]) == 3
    assert best["latency_us"] < 0.6e6
    row = {"title": "Llama", "link": "tcp", "libraries": libraries}
    assert list(report.failures(row)) == ["Llama, TCP: NIXL (b, read): 7 bytes were wrong"]


def test_the_peers_are_refused_outside_a_namespace_of_the_benchmark():
    with pytest.raises(namespace.NotIsolatedError):
        namespace.require_isolation()


def test_a_whole_run_with_kvferry(tmp_path):
    out = tmp_path / "peers.json"
    options = ["--libraries=kvferry", "--cases=mla", "--links=tcp", "--mib=4", "--rounds=1", f"--out={out}"]
    options += ["--data=normal", "--compression=off"]
    path = os.pathsep.join([str(Path(cases.__file__).parents[1]), *sys.path])
    command = [sys.executable, "-m", "peers", *options]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=120)
    if "network namespace" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(out.read_text())["rows"][0]["libraries"]["kvferry"]
    assert (result["link"], result["bytes"]) == ("tcp", 3 * 16 * 61 * 1152)
    assert (result["wire_bytes"], result["options"]["compression"]) == (result["bytes"], "off")
    assert "Data: normal" in done.stdout
