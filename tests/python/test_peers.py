"""The side-by-side benchmark's own parts: if they are wrong, so is every figure that it prints."""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest

import kvferry
from peers import cases, comparison, engine, links, namespace, report, rows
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
    def __init__(self, name, rates):
        self.setup = Setup("nixl", name, ListNode, tuple(rates))
        self.rates = rates

    def load(self, workload):
        self.workload = workload

    def connect(self):
        pass

    def describe(self):
        return {}

    def warm_up(self, operation, share):
        return self.sample(operation, share)[0]

    def sample(self, operation, share):
        if self.rates[operation] is None:
            raise MeasurementError("7 bytes were wrong")
        size = self.workload.blocks(0, share) * self.workload.case.block_bytes
        return [Sample(size, size / self.rates[operation] / 1e9)]


def test_a_library_gets_its_best_figure_in_bounded_time_and_keeps_its_failures():
    workload = cases.workload_for("llama", 1 << 30, None)
    runners = [FakeRunner("a", {READ: 0.1, WRITE: 0.2}), FakeRunner("b", {READ: None})]
    libraries = comparison.compare(runners, workload, rounds=3, sample_seconds=0.5)
    best = libraries["nixl"]
    assert (best["setup"], best["operation"], best["shortened"]) == ("a", WRITE, True)
    assert best["gb_per_s"] == pytest.approx(0.2)
    assert len(best["samples_us"]) == 3
    assert best["latency_us"] < 0.6e6
    row = {"title": "Llama", "link_title": "TCP", "libraries": libraries}
    assert list(report.failures(row)) == ["Llama, TCP: NIXL (b, read): 7 bytes were wrong"]


def test_the_peers_are_refused_outside_a_namespace_of_the_benchmark():
    with pytest.raises(namespace.NotIsolatedError):
        namespace.require_isolation()


def test_a_link_is_never_shaped_outside_that_namespace():
    with pytest.raises(namespace.NotIsolatedError), links.shaped(links.links()["tcp"]):
        pass


def test_the_usual_rows_share_processes_where_their_ranks_and_link_are_the_same():
    groups = rows.plan(None, list(links.links()), ["random", "cache.npy"], 1 << 24, None)
    assert [(group[0].link, [row.case for row in group]) for group in groups] == [
        ("same-host", ["llama", "tp8-rank", "mla", "one-block"]),
        ("tcp", ["llama", "llama", "tp8-rank", "mla", "one-block"]),
        ("tcp", ["busy"]),
        ("limited", ["llama", "llama"]),
        ("long", ["one-block", "llama"]),
        ("same-host", ["tp4-tp2"]),
        ("tcp", ["tp4-tp2"]),
    ]
    assert [(row.title, row.workload.data) for row in groups[3]] == [
        ("Llama-3.1-8B", "random"),
        ("Llama-3.1-8B, real values", "cache.npy"),
    ]
    assert [row.case for row in rows.plan(["mla"], ["long"], ["random"], 1 << 24, None)[0]] == ["mla"]


def test_the_engine_loses_what_overlapping_products_took_beyond_the_usual():
    durations = [0.5, 1, 1, 3, 1.5, 1, 1, 1.25, 1]
    ends = numpy.cumsum([0, *durations]).tolist()
    assert engine.lost_seconds(ends, [(3, 6), (6.5, 6.75), (9.25, 9.5)]) == pytest.approx([2.5, 0, 0.25])


def test_the_engine_runs_from_its_start_until_after_its_stop(monkeypatch):
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    loop = engine.Engine(gpu=False)
    for _ in range(2):
        before = time.monotonic()
        loop.start()
        running = time.monotonic()
        ends = loop.stop()
        assert before < ends[0] < running < ends[-1]


def run_python(*arguments, **environment):
    path = os.pathsep.join([str(Path(cases.__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": path} | environment
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=120)
    if "cannot make a network namespace" in done.stderr or "needs util-linux" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compare(folder, *options, **environment):
    out = folder / "peers.json"
    text = run_python(
        "-m", "peers", "--libraries=kvferry", "--mib=4", "--rounds=1", f"--out={out}", *options, **environment
    )
    return json.loads(out.read_text()), text


def test_a_whole_run_with_kvferry(tmp_path):
    options = ["--cases", "mla", "llama", "busy", "--links=tcp", "--data=normal", "--compression=off"]
    results, text = compare(tmp_path, *options)
    mla, llama, busy = (row["libraries"]["kvferry"] for row in results["rows"])
    assert (mla["path"], mla["link"], mla["bytes"]) == ("tcp", "tcp", 3 * 16 * 61 * 1152)
    assert (mla["wire_bytes"], mla["options"]["compression"]) == (mla["bytes"], "off")
    assert llama["bytes"] == busy["bytes"] == 4 << 20
    assert "engine_loss" not in llama
    assert numpy.sign(busy["engine_loss"]) == numpy.sign(busy["engine_ms_per_gb"]) != 0
    assert "Data: normal" in text
    assert "The engine loses" in text


def test_the_command_can_stand_in_for_the_package(tmp_path):
    program = Path(kvferry.__file__).parent / "bin" / "kvferry"
    results, _ = compare(tmp_path, "--cases", "mla", "busy", "--links=tcp", f"--program={program}")
    (mla,) = (row["libraries"]["kvferry"] for row in results["rows"])
    assert mla["command"][:2] == [str(program), "bench"]
    assert (mla["path"], mla["link"], mla["bytes"]) == ("tcp", "tcp", 3 * 16 * 61 * 1152)
    assert list(results["skipped"]) == ["busy"]


def test_the_links_are_as_slow_as_asked_and_further_data_gets_rows_of_its_own(tmp_path):
    options = ["--cases=llama", "--links", "limited", "long", "tcp", "--gbit=0.2", "--round-trip-ms=150"]
    results, _ = compare(tmp_path, *options, "--data", "random", "normal", "--compression=on")
    if results["skipped"]:
        pytest.skip(str(results["skipped"]))
    found = {(row["link"], row["data"]): row["libraries"]["kvferry"] for row in results["rows"]}
    # The limiter lets an eighth of these bytes through at once.
    assert found["limited", "random"]["gb_per_s"] < 0.2 / 8 * 1.2
    assert found["long", "random"]["latency_us"] > 150e3
    assert found["tcp", "normal"]["wire_bytes"] < 0.8 * found["tcp", "random"]["wire_bytes"]


def test_loopback_is_as_it_was_after_each_link():
    script = """
import pathlib, subprocess
from peers import links, namespace
namespace.enter()
def state():
    shown = subprocess.check_output("PATH=$PATH:/usr/sbin; ip rule; ip link; tc qdisc", shell=True, text=True)
    return shown.replace("proto kernel", "").split(), pathlib.Path("/proc/sys/net/ipv4/tcp_rmem").read_text()
try:
    before = state()
    for name in ("limited", "long"):
        with links.shaped(links.links()[name]):
            assert state() != before
        assert state() == before
except (links.LinkError, subprocess.CalledProcessError) as error:
    print(error)
"""
    if cause := run_python("-c", script):
        pytest.skip(cause)


def test_a_link_that_cannot_be_made_is_reported_with_its_cause(tmp_path):
    (tmp_path / "tc").write_text("#!/bin/sh\necho 'Specified qdisc kind is unknown.' >&2\nexit 2\n")
    (tmp_path / "tc").chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    results, text = compare(tmp_path, "--cases=one-block", "--links", "limited", "tcp", PATH=path)
    assert [row["link"] for row in results["rows"]] == ["tcp"]
    assert "qdisc kind is unknown" in results["skipped"]["TCP, 10 Gb/s"]
    assert "Skipped TCP, 10 Gb/s" in text


def test_the_chart_gives_each_wait_and_says_where_kvferry_is_slower():
    pytest.importorskip("matplotlib")
    from peers import charts

    libraries = {
        "kvferry": {"gb_per_s": 1, "shortened": False},
        "nixl": {"gb_per_s": 1.25, "shortened": True},
        "mooncake": {"error": "it hung"},
    }
    row = {"case": "llama", "title": "Llama", "link": "long", "link_title": "Far", "tokens": 2048, "bytes": 250e6}
    row |= {"fragment_bytes": 256}
    row |= {"libraries": libraries, "ratio_to_faster_peer": report.ratio_to_faster_peer(libraries)}
    figure = charts.draw({"memory": "host", "hardware": {"cores": 2, "cpu": "some CPU"}, "rows": [row]})
    texts = {text.get_text() for text in figure.axes[0].texts}
    assert {"Far", "Llama", "256 B", "2,048"} <= texts
    assert {"250 ms", "*200 ms", "failed", "1.25\N{MULTIPLICATION SIGN} slower"} <= texts


def test_the_chart_draws_results_of_release_0_1_0():
    pytest.importorskip("matplotlib")
    from peers import charts

    row = {"case": "llama", "title": "Llama", "link": "same-host", "fragment_bytes": 256, "tokens": 16, "bytes": 2e6}
    row |= {"libraries": {"kvferry": {"gb_per_s": 1, "shortened": False}}, "ratio_to_faster_peer": None}
    figure = charts.draw({"memory": "host", "hardware": {"cores": 2, "cpu": "some CPU"}, "rows": [row]})
    assert {"Same host", "Llama", "2.00 ms"} <= {text.get_text() for text in figure.axes[0].texts}
