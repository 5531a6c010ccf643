import shlex

import pytest

from bench import gpu


def test_the_plan_fits_its_budget_and_each_part_a_call_of_ten_minutes():
    assert sum(part.seconds for part in gpu.PLAN.values()) <= gpu.BUDGET
    assert all(2 * part.seconds < 600 for part in (gpu.PLAN | gpu.BY_NAME_ONLY).values())


@pytest.fixture
def call(monkeypatch, tmp_path):
    """Calls the command with parts that take the seconds that they name, on a pretended clock."""
    now, ran = [0], []

    def run(command, limit, log):
        name, seconds, *status = command.split()
        ran.append(name)
        now[0] += min(int(seconds), limit)
        return "out of time" if int(seconds) > limit else status[0] if status else gpu.OK

    def call(plan, *argv):
        parts = {name: gpu.Part(100, f"{name} {how}", "") for name, how in plan.items()}
        monkeypatch.setattr(gpu, "PLAN", parts)
        ran.clear()
        return gpu.main([*argv, "--out", str(tmp_path)]), "".join(ran)

    monkeypatch.setattr(gpu, "run", run)
    monkeypatch.setattr(gpu, "install", lambda _: True)
    monkeypatch.setattr(gpu, "card", lambda: "H100")
    monkeypatch.setattr(gpu.time, "monotonic", lambda: now[0])
    return call


def test_a_call_stops_within_its_minutes_and_the_next_goes_on(call):
    plan = {"a": "90", "b": "180", "c": "100", "d": "100"}
    assert call(plan, "--minutes=4") == (0, "ab")  # b is cut short
    assert call(plan, "--minutes=4") == (0, "b")  # c's share does not fit
    assert call(plan) == (0, "cd")
    assert call(plan) == (0, "")
    assert call(plan, "c") == (0, "c")


def test_a_failure_spares_the_others_and_shows_until_it_is_mended(call):
    plan = {"a": "1 failed", "b": "999", "c": "1"}
    assert call(plan) == (1, "abc")
    assert call(plan) == (1, "")
    assert call(dict.fromkeys(plan, "1"), "a", "b") == (0, "ab")
    assert call(plan) == (0, "")


def test_slow_parts_cost_the_last_ones_their_time(call, monkeypatch):
    monkeypatch.setattr(gpu, "BUDGET", 300)
    assert call({"a": "150", "b": "150", "c": "1"}) == (0, "ab")


def test_other_code_or_another_card_starts_afresh(call, monkeypatch, tmp_path):
    assert [call({"a": "1"})[1] for _ in range(2)] == ["a", ""]
    monkeypatch.setattr(gpu, "card", lambda: "H200")
    assert call({"a": "1"})[1] == "a"
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    assert call({"a": "1"})[1] == "a"


def test_an_unknown_part_or_a_missing_card_is_refused(call, monkeypatch):
    with pytest.raises(SystemExit):
        call({"a": "1"}, "everything")
    monkeypatch.setattr(gpu, "card", lambda: "")
    with pytest.raises(SystemExit):
        call({"a": "1"})


def test_a_part_that_is_out_of_time_may_still_say_what_it_found(tmp_path):
    script = "trap 'echo 2 fail''ed; exit' INT; sleep 600"
    assert gpu.run(f"sh -c {shlex.quote(script)}", 1, log := tmp_path / "log") == "out of time"
    assert log.read_text().endswith("2 failed\n")
    assert gpu.run("python -c 'raise SystemExit(3)'", 60, log) == "exit status 3"
