import threading

from torch._C._profiler import _ExperimentalConfig
from torch.profiler import profile, schedule

from gradwire._torch import profiler
from gradwire._torch.profiler import is_profiling, span


def test_the_flag_follows_recording_and_a_span_is_named():
    seen = [is_profiling()]
    with profile(schedule=schedule(wait=1, warmup=1, active=1, repeat=1)) as recorded:
        for step in range(4):
            with span(f"step {step}"):
                seen.append(bool(is_profiling()))
            recorded.step()
    assert seen == [False, False, False, True, False] and is_profiling() is False
    assert [each.name for each in recorded.events() if "gradwire" in each.name] == [
        "gradwire: step 2"
    ]


def test_a_span_is_not_ended_under_a_later_profiler():
    """That would write to the freed memory of the first."""
    inside, leave = threading.Event(), threading.Event()

    def work():
        with span("long"):
            inside.set()
            leave.wait(20)

    thread, before = threading.Thread(target=work), len(profiler._outlived)
    with profile(experimental_config=_ExperimentalConfig(profile_all_threads=True)):
        thread.start()
        assert inside.wait(20)
    with profile(experimental_config=_ExperimentalConfig(profile_all_threads=True)):
        with span("short"):
            pass
        leave.set()
        thread.join()
    assert [each.name for each in profiler._outlived[before:]] == ["gradwire: long"]
