"""The parts of tools/bench that decide what is published. They need none of the peers."""

import os
from dataclasses import replace
from operator import itemgetter

import numpy as np
import pytest
from scipy.spatial import cKDTree

if not hasattr(os, "sched_getaffinity"):
    pytest.skip("the benchmark needs Linux", allow_module_level=True)

from benchmarks import compare, machine, report, timing
from benchmarks.fleet import LEAST_SEATS, Fleet, K
from benchmarks.peers import postgis, redis
from benchmarks.peers.ordering import MOST_FOR_SHORT_KEYS, in_spatial_order, spatial_order
from benchmarks.results import Results, record_of
from benchmarks.rows import Baseline, Figures, Mismatch, Row, Skipped, faster
from benchmarks.timing import Contender

HERE = {"hardware": "this machine", "instructions": "AVX2", "versions": "Python"}
THERE = HERE | {"instructions": "AVX-512"}


def put(results, suite, figures, on=HERE):
    rows = [Row(name, None) for name in {**results.suites.get(suite, {}), **figures}]
    for name, each in figures.items():
        results.put(suite, on, rows, name, record_of(each, [faster(3, "peer")]) | {"scale": 1, "seed": 0})


def with_ratio(ratio, batch=1000):
    return Figures(1, "µs", {"peer": ratio}, extra={"batch": batch})


@pytest.mark.parametrize(("count", "dim"), [(5000, 2), (5000, 3), (MOST_FOR_SHORT_KEYS + 1, 3)])
def test_spatial_order_puts_near_points_together(count, dim):
    points = np.random.default_rng(0).random((count, dim)).astype(np.float32)
    given, order = points.copy(), spatial_order(points)
    assert np.array_equal(points, given)
    assert np.array_equal(np.sort(order), np.arange(count))
    assert np.abs(np.diff(points[order], axis=0)).mean() < np.abs(np.diff(points, axis=0)).mean() / 5


@pytest.mark.parametrize("dim", [1, 3, 40])
def test_a_peer_with_sorted_queries_answers_in_the_order_asked(dim):
    rng = np.random.default_rng(dim)
    tree, queries = cKDTree(rng.random((500, dim))), rng.random((200, dim))
    queries[:, 1:2] = 0.5  # an axis with no extent
    radius = np.median(tree.query(queries, 5)[0])
    for is_ragged, peer in enumerate(
        [
            Contender(lambda x: tree.query(x, 3), (queries,), itemgetter(1)),
            Contender(lambda x: tree.query_ball_point(x, radius), (queries,), list),
        ]
    ):
        plain, ordered = (
            list(map(list, way.read(way.call(queries)))) for way in (peer, in_spatial_order(peer, is_ragged))
        )
        assert ordered == plain


def test_only_a_rival_that_is_far_behind_loses_its_turns(monkeypatch):
    turns = []

    def turn(contender, batch, start, count):
        turns.append(contender.call)
        return contender.call, iter([])

    monkeypatch.setattr(timing, "_queries_a_turn", lambda *_: 1)
    monkeypatch.setattr(timing, "_turn", turn)
    rival = Contender(1.0, (np.zeros(9),), iter, rival=True)
    close, behind, other = replace(rival, call=1.2), replace(rival, call=2.0), replace(rival, call=9.0, rival=False)
    laps = timing.race({"best": rival, "close": close, "behind": behind, "other": other}, 1, 3)
    assert [turns.count(seconds) for seconds in (1.0, 1.2, 2.0, 9.0)] == [3, 3, 1, 3]
    assert laps["behind"].micros == 2e6


def test_the_mean_caps_each_row_and_comes_with_the_median():
    results = Results(None)
    put(results, "wide", {"a": with_ratio(800), "b": with_ratio(5), "c": with_ratio(0.27, 10), "d": with_ratio(9, 1)})
    mean, worst = results.summary("wide").values()
    assert mean["ratio"] == pytest.approx((20 * 5 * 0.27) ** (1 / 3))
    assert mean["note"] == "median 5.00x; 3 rows"
    assert (worst["ratio"], worst["note"]) == (5, "b")


def test_a_suite_never_holds_rows_from_two_machines(tmp_path):
    path = tmp_path / "results.json"
    put(Results(path), "long", {"a": with_ratio(2)}, THERE)
    put(Results(path), "short", {"b": with_ratio(2), "c": with_ratio(2)}, THERE)
    put(Results(path), "short", {"c": with_ratio(2)})
    put(Results(path), "short", {"d": with_ratio(2)})
    assert list(Results(path).suites["short"]) == ["c", "d"]
    page = report.markdown(Results(path), {"short": "Short.", "long": "Long."}, {})
    assert "- `short`: this machine, with kernels compiled for **AVX2**" in page
    assert "- `long`: this machine, with kernels compiled for **AVX-512**" in page


def test_the_page_lists_losses_to_other_libraries_and_leaves_targets_to_the_tool():
    results = Results(None)
    floor = Baseline("a floor")
    lost, won = Figures(4, "s", {"peer": 2, "slow": 9, floor: 1}), Figures(4, "s", {"peer": 20, floor: 1})
    put(results, "suite", {"lost": lost, "won": won})
    page = report.markdown(results, {"suite": "A suite."}, {})
    losses = page[page.index("Where it loses") : page.index("### Suite")]
    assert "| lost | 4.00 s | peer 2.00 | 0.500x |" in losses
    assert "won" not in losses
    assert "3x peer" not in page
    assert "3x peer: MISSED" in report.targets(results)
    assert report.targets(results).endswith("1 of 2 targets are met.")


@pytest.mark.parametrize(
    ("widest", "native", "chosen"), [("AVX-512", False, "AVX2"), ("AVX-512", True, "AVX-512"), ("NEON", False, "NEON")]
)
def test_kernels_are_held_to_avx2_only_where_there_is_more(monkeypatch, widest, native, chosen):
    monkeypatch.setattr(os, "environ", {"NUMBA_CPU_NAME": "generic"})
    monkeypatch.setattr(machine, "widest_instructions", lambda: widest)
    assert machine.choose_instructions(native) == chosen
    whole = {"NUMBA_CPU_NAME": machine.get_host_cpu_name()} if widest == "AVX-512" else {}
    assert os.environ == (whole if chosen == widest else {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": ""})


def test_compare_looks_again_at_a_suspect_row_and_blames_only_a_steady_loss():
    assert not compare.wants_another([0.8], 10)
    assert compare.wants_another([1.0], 100)
    assert compare.wants_another([1.2, 1.1], 10)
    assert not compare.wants_another([1.2] * compare.MOST_PASSES, 10)
    assert [compare.verdict(ratios) for ratios in ([1.0, 1.3, 0.9], [1.2, 0.9, 1.2], [1.2, 1.1, 1.02])] == [
        "",
        "unclear",
        "SLOWER",
    ]


def test_compare_skips_a_row_that_only_the_older_commit_cannot_run():
    figures, failure = Figures(1, "s"), RuntimeError("Traceback:\n  open(fields=...)\nTypeError: no fields\n")
    with pytest.raises(Skipped, match=r"^the older commit cannot run it: TypeError: no fields$"):
        compare.require_figures(figures, failure)
    for then in (figures, failure):
        with pytest.raises(RuntimeError, match="broken now"):
            compare.require_figures(RuntimeError("broken now"), then)


def test_postgis_rows_need_a_server_that_has_the_extension(monkeypatch, tmp_path):
    def install(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).touch()

    monkeypatch.setattr(postgis, "PROGRAMS", tmp_path / "lib")
    monkeypatch.setattr(postgis, "SHARED", tmp_path / "share")
    install("lib/17/bin/postgres", "share/16/extension/postgis.control")
    with pytest.raises(Skipped, match="apt install"), postgis.server():
        pass
    for version in ("9.6", "15"):
        install(f"lib/{version}/bin/postgres", f"share/{version}/extension/postgis.control")
    assert postgis.find_programs() == tmp_path / "lib/15/bin"


def test_redis_rows_need_its_server(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Skipped, match="apt install redis-server"), redis.server(tmp_path):
        pass


def test_a_side_that_misses_an_update_of_the_fleet_is_found():
    fleet = Fleet(100, True, np.random.default_rng(0))
    fleet.moves(1)
    (_, old_points, old_fields), (_, points, fields) = (
        map(list, zip(*updates, strict=True)) for updates in (fleet.first, fleet.state.values())
    )
    fleet.require_state("peer", 100, points, fields)
    for state in [(101, points, fields), (100, old_points, fields), (100, points, old_fields)]:
        with pytest.raises(Mismatch):
            fleet.require_state("peer", *state)


def test_a_search_of_the_fleet_must_apply_the_filter_and_miss_no_vehicle():
    fleet = Fleet(20_000, True, np.random.default_rng(0))
    [query] = fleet.places(1)
    near = sorted(fleet.first, key=lambda u: np.hypot(*np.subtract(u.point, query) * [1, np.cos(np.radians(query[0]))]))
    passing = [update.id for update in near if update.fields["free"] and update.fields["seats"] >= LEAST_SEATS]
    fleet.require_nearest("peer", [query], [passing[:K]])
    for wrong in ([update.id for update in near[:K]], passing[1 : K + 1]):
        with pytest.raises(Mismatch):
            fleet.require_nearest("peer", [query], [wrong])
