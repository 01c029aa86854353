from nodeagent.exec.reconciler import Orders, Reconciler, Settle, Start, StopTask
from nodeagent.model.launch import Assignment, AttemptKey, Launch, Owner, Stamp
from nodeagent.model.reports import AttemptReport, Phase

KEY, OTHER = AttemptKey("job", 0, 1), AttemptKey("other", 0, 1)
EARLY, LATE = Stamp(1, 1, 5), Stamp(1, 1, 9)


def assignment(key=KEY, **fields):
    return Assignment(key, Owner("ann", 1000, 1000), Launch(("true",)), **fields)


def test_an_order_that_is_repeated_is_carried_out_once():
    reconciler, start = Reconciler(Stamp(), []), Orders(EARLY, start=(assignment(),))
    assert [reconciler.obey(start, None) for _ in range(2)] == [[Start(assignment())], []]
    stop = Orders(LATE, stop=(KEY,))
    assert [reconciler.obey(stop, None) for _ in range(2)] == [[StopTask(KEY)], []]


def test_late_orders_do_not_bring_a_settled_attempt_back():
    reconciler = Reconciler(Stamp(), [AttemptReport(KEY, Phase.ENDED)])
    assert reconciler.obey(Orders(LATE, settle=(KEY,)), None) == [Settle((KEY,), LATE)]
    assert reconciler.obey(Orders(EARLY, start=(assignment(),)), None) == []
    assert reconciler.obey(Orders(LATE, stop=(KEY,)), None) == []
    assert reconciler.attempts == {}


def test_an_attempt_that_still_runs_is_not_settled():
    reconciler = Reconciler(Stamp(), [AttemptReport(KEY, Phase.RUNNING)])
    assert reconciler.obey(Orders(LATE, settle=(KEY,)), None) == []


def test_a_start_waits_for_its_gpu():
    reconciler = Reconciler(Stamp(), [AttemptReport(OTHER, Phase.RUNNING, ("gpu0",))])
    orders = Orders(EARLY, start=(assignment(gpus=("gpu0", "gpu1")),))
    assert reconciler.obey(orders, None) == []
    reconciler.observe(AttemptReport(OTHER, Phase.ENDED, ("gpu0",)))
    assert reconciler.obey(orders, None) == [Start(orders.start[0])]


def test_a_head_job_waits_for_the_lease_of_its_own_epoch():
    reconciler, orders = Reconciler(Stamp(), []), Orders(EARLY, start=(assignment(epoch=4),))
    assert [len(reconciler.obey(orders, epoch)) for epoch in (None, 3, 5, 4)] == [0, 0, 0, 1]
