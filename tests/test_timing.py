from uavkernels import timing


def test_timers_take_turns_and_each_gets_its_own_median():
    samples = iter([1, 10, 9, 30, 2, 20])
    assert timing.medians_in_turn([samples.__next__] * 2, rounds=3) == [2, 20]


def test_a_slow_first_call_is_not_counted(monkeypatch):
    now, durations = [0], iter([100, 1, 5, 2, 100, 3])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def call():
        now[0] += next(durations)

    assert timing.median_seconds(call, rounds=3) == 2
    assert timing.warm_seconds(call) == 3
