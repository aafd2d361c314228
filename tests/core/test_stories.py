import pytest

from gpuctl.protocol.units import GIB
from gpud.core import events
from gpud.core.state.apply import IllegalRecord
from gpud.core.state.model import Batch, Span, Sweep
from gpud.core.state.records import Started
from tests.support.story import Machine


def test_a_gpu_is_not_granted_again_until_its_memory_is_back():
    machine = Machine(gpus=1)
    first, second = machine.ask("alice"), machine.ask("bob")
    assert machine.reads() == [(first, [0])]
    machine.exits(first)
    assert machine.reads(used="18G") == []
    assert machine.why(second) == "needs 1 GPU, none is free; GPU 0 is stuck (18G not given back after job 1)"
    assert machine.reads(used="0") == [(second, [0])]


def test_a_reading_begun_before_the_job_left_frees_nothing():
    machine = Machine(gpus=1)
    first, second = machine.ask(), machine.ask()
    machine.reads()
    begun = machine.table.state.next_event
    machine.exits(first)
    assert machine.reads(begun_before=begun) == []
    assert machine.reads() == [(second, [0])]


def test_a_job_with_processes_left_keeps_its_gpu():
    machine = Machine(gpus=1)
    first, second = machine.ask(), machine.ask()
    machine.reads()
    machine.exits(first, status=3, empty=False)
    assert (first.state, machine.reads()) == ("ending", [])
    machine.send(events.ProcessesGone(first))
    assert (first.state, first.exit_code, machine.reads()) == ("failed", 3, [(second, [0])])


def test_much_memory_with_no_process_listed_is_someones():
    machine = Machine(gpus=1)
    machine.reads(used="3G")
    assert machine.states() == ["free"]
    machine.reads(used="40G")
    assert machine.states() == ["busy"]


def test_a_site_can_forbid_overtaking():
    machine = Machine(gpus=2, overtake=0)
    running, large, small = machine.ask(), machine.ask("bob", gpus=2), machine.ask()
    assert machine.reads() == [(running, [0])]
    assert machine.why(small) == "needs 1 GPU, none is free; held by alice #1; GPU 1 is kept for bob #2"
    machine.exits(running)
    assert machine.reads(used="9G") == []
    assert machine.reads(used="0") == [(large, [0, 1])]


def test_a_job_that_waits_for_one_gpu_does_not_block_the_others():
    machine = Machine(gpus=2)
    machine.ask(gpu_ids=("0",))
    machine.ask(gpu_ids=("0",))
    anywhere = machine.ask()
    assert machine.reads()[1:] == [(anywhere, [1])]


@pytest.mark.parametrize("trouble", [{"pids": [77]}, {"fault": "it is lost"}])
def test_a_job_that_needs_a_gpu_in_trouble_keeps_no_others_idle(trouble):
    machine = Machine(gpus=2)
    machine.ask(gpus=2)
    small = machine.ask()
    assert machine.reads(gpu=0, **trouble) == [(small, [1])]


def test_an_offer_lapses_after_five_seconds():
    machine = Machine(gpus=1)
    slow, quick = machine.ask(), machine.ask()
    assert machine.offers() == [slow]
    machine.clock += 4.9
    assert machine.offers() == []
    machine.clock += 0.1
    assert machine.offers() == [quick]
    assert (machine.takes(slow), machine.takes(quick)) == (False, True)


def test_an_offer_goes_bad_if_someone_takes_the_gpu_meanwhile():
    machine = Machine(gpus=1)
    job = machine.ask()
    machine.offers()
    machine.offers(pids=[77])
    assert not machine.takes(job)
    assert machine.reads(pids=[]) == [(job, [0])]


def test_gpu_mem_counts_what_a_desktop_holds():
    machine = Machine(gpus=1, memory="24G")
    job = machine.ask(gpu_mem=24 * GIB)
    assert machine.reads(used="3G") == []
    assert machine.why(job) == "needs 1 GPU, none is free; GPU 0 has under 24G free"
    assert machine.reads(used="4M") == [(job, [0])]


def test_the_first_cause_of_an_ending_stands():
    machine = Machine(gpus=1)
    job = machine.ask(time=60, grace=10)
    machine.reads()
    machine.send(events.TimeUp(job))
    machine.clock += 5
    machine.cancel(job)
    assert job.kill_at == 10
    machine.exits(job, status=0)
    assert (job.state, job.exit_code) == ("timeout", 0)


def test_a_command_that_ends_before_its_signal_keeps_its_own_outcome():
    machine = Machine(gpus=1)
    machine.signals_arrive = False
    job = machine.ask(time=60)
    machine.reads()
    machine.send(events.TimeUp(job))
    machine.exits(job, status=0)
    assert (job.state, job.cause) == ("done", "exit")


@pytest.mark.parametrize("force", [False, True])
def test_a_cancel_holds_if_the_command_fails_before_the_signal_of_its_time_limit(force):
    machine = Machine(gpus=1)
    machine.signals_arrive = False
    job = machine.ask(kind="submit", batch=Batch(b"/log", retries=2), time=60)
    machine.reads()
    machine.send(events.TimeUp(job))
    machine.cancel(job, force=force)
    machine.exits(job, status=1)
    assert (job.state, job.attempt) == ("cancelled", 1)


def test_a_gpu_that_vanishes_stays_in_view():
    machine = Machine(gpus=2)
    machine.samples.pop()
    machine.reads()
    assert machine.states() == ["free", "faulty"]


def test_no_record_can_double_book():
    machine = Machine(gpus=1)
    first, second = machine.ask(), machine.ask()
    machine.reads()
    with pytest.raises(IllegalRecord, match="GPU 0 is held by job 1"):
        machine.send(events.ProposalWritten([Started(0, second.id, first.lease, 1000, "key")]))
    assert second.state == "queued"


def test_a_provisional_job_that_is_never_confirmed_gives_its_gpu_back():
    machine = Machine(gpus=1)
    forgotten = machine.ask(kind="submit", batch=Batch(b"/log", provisional=True))
    assert machine.offers() == [forgotten]
    waiter = machine.ask("bob")
    machine.passes("59s")
    assert (machine.reads(), forgotten.state) == ([], "queued")
    machine.passes("1s")
    assert (machine.reads(), forgotten.cause) == ([], "unconfirmed")
    assert machine.reads() == [(waiter, [0])]


def test_a_job_cancelled_after_its_keeper_died_stays_cancelled_through_a_reboot():
    machine = Machine(gpus=1)
    job = machine.ask(kind="submit", batch=Batch(b"/log"))
    machine.reads()
    machine.send(events.HoldersGone(job))
    machine.cancel(job)
    machine.restart("another boot")
    assert machine.job(job.id).state == "cancelled"


def test_a_task_of_a_sweep_that_was_called_off_is_not_queued_again():
    machine = Machine(gpus=1)
    sweep = machine.ask(kind="submit", batch=Batch(b"/log", sweep=Sweep((Span(0, 9),))))
    ((task, _),) = machine.reads()
    machine.update(sweep, held=True)
    machine.cancel(sweep, only_if_waiting=True)
    machine.restart("another boot")
    assert machine.job(task.id).state == "lost"
