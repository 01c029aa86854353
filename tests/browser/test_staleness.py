"""What is not known to be true now does not look as if it were."""

import re
from urllib.parse import urlsplit

import pytest

AGE = re.compile(r"This is how it stood at [\w :]+, \w+ ago")


def row(job):
    return f'tr[data-key="{job}"]'


def host(agent):
    return f'.host[data-key="{agent.name}"]'


def assert_clock_stands(page, job, ticking):
    """While the text of `ticking` moves on twice."""
    before = page.await_text(f"{row(job)} .time")
    for _ in range(2):
        text = page.texts(ticking)
        page.await_(lambda text=text: page.texts(ticking) != text, "time to pass")
    assert page.texts(f"{row(job)} .time") == [before]


def test_a_silent_hosts_work_is_unknown_and_its_logs_go_on_when_it_is_back(lab):
    desk, silent, (go_on, until_told) = lab.desk, lab.follower(), lab.gate()
    # The first task's log is too long for the ledger, and no history has it while the job lasts.
    second = f"echo before; {until_told}; echo after; sleep 600"
    script = f"if [ $NODEAGENT_TASK = 0 ]; then seq 20000; else {second}; fi"
    stranded = desk.submit(script, array="0-1%1", gpus=4, node=silent.name)
    going_on, _ = desk.start_sleeper(node=desk.name)
    page, running_log = lab.open(), lab.open(f"job={stranded}&task=1")
    running_log.await_text("#log", "before\n")
    page.await_count(f"{host(silent)} .gpu.held", 4)

    silent.kill()
    ended_log = lab.open(f"job={stranded}&task=0")
    for log in (running_log, ended_log):
        log.await_text("#log-note", "not answering")
    assert running_log.texts("#log") == ["before\n"]
    assert "\n10000\n" not in ended_log.await_text("#log", "\n20000\n")
    page.await_text(f'{row(stranded)} [data-label="State"]', "unknown")
    page.await_text(host(silent), "tasks unknown")
    page.await_count(f"{host(silent)} .gpu.unknown", 8)
    page.await_text(f"{row(going_on)} .state.good", "running")
    assert_clock_stands(page, stranded, ticking=f"{row(going_on)} .time")

    silent.start()
    ended_log.await_text("#log", "\n10000\n")
    for log in (running_log, ended_log):
        log.await_true("!/not answering/.test(document.body.innerText)")
    go_on.touch()
    running_log.await_texts("#log", ["before\nafter\n"])
    lab.cluster.await_health()


@pytest.mark.variant
def test_the_page_follows_the_loss_of_the_heads_power(lab):
    named = lab.desk.await_head()
    head = lab.cluster[named["name"]]
    stranded, _ = lab.desk.start_sleeper(name="finetune", gpus=4, node=head.name)
    going_on, _ = lab.desk.start_sleeper(name="train-llm", gpus=8, node=lab.follower().name)
    page = lab.open()
    page.await_text(f"{host(head)} .badge.head", "head")
    page.await_text('[data-tile="GPUs"]', "12 of 25 free")

    head.host.power_cut()
    page.await_text("#events li", f"is head (epoch {named['epoch'] + 1})")
    page.await_text(".host:not(.is-failed) .badge.head", "head")
    page.await_text("#problems li", f"{head.name} is not answering")
    page.await_count(f"{host(head)}.is-failed .gpu.unknown", 8)
    page.await_text(f"{row(stranded)} .state", "unknown")
    page.await_text(f"{row(going_on)} .state.good", "running")
    page.photograph("lost-head")


def test_without_quorum_the_page_says_how_old_it_is_and_calls_nothing_running_or_free(lab):
    desk, survivor = lab.desk, lab.follower()
    end, until_end = lab.gate()
    job = desk.submit(until_end, gpus=2, node=survivor.name)
    desk.await_state(job, "running")
    survivor.await_commit_of(lab.cluster[desk.await_leader()])
    page = lab.open()
    page.await_text(f"{row(job)} .state.good", "running")
    page.await_count(f"{host(desk)} .gpu.foreign", 1)

    for voter in lab.voters:
        if voter is not survivor:
            voter.kill()
    end.touch()
    assert AGE.search(page.await_text("#notice", "No quorum"))
    page.await_text(f"{row(job)} .state", "was running")
    # The rows come from the survivor by now, as they do for someone who has only just come.
    page.reload()
    page.await_text("#live", "No quorum")
    page.await_text(f"{row(job)} .state", "was running")
    page.await_count("#hosts .cards .gpu.unknown", 25)
    page.await_text('[data-tile="GPUs"]', "? of 25 free")
    page.await_text('[data-tile="Jobs"]', "last known: 1 running")
    page.await_text("#queue", "no quorum")
    assert_clock_stands(page, job, ticking="#notice")
    page.photograph("no-quorum")

    survivor.kill()
    page.await_text('[data-tile="Jobs"]', "no voter answers")
    assert page.texts(".gpu.free, .gpu.held, #running .state.good") == []

    lab.cluster.start(lab.voters)
    page.await_text(f"#ended {row(job)} .state", "succeeded")
    page.await_count(f"{host(desk)} .gpu.foreign", 1)
    page.await_texts("#live, #notice", ["Live", ""])
    lab.cluster.await_health()


def test_a_page_says_that_its_agent_is_away_even_if_it_is_loaded_then_and_recovers(lab):
    job, _ = lab.desk.start_sleeper(gpus=1, node="gpu-01")
    page = lab.open()
    page.await_text(f"{row(job)} .state.good", "running")

    lab.desk.stop()
    assert AGE.search(page.await_text("#notice", "The agent on desk does not answer"))
    assert page.texts(f"{row(job)} .state") == ["was running"]
    assert page.texts(".gpu.free, .gpu.held, #hosts .good") == []
    assert_clock_stands(page, job, ticking="#notice")
    page.photograph("agent-away")
    page.reload()
    page.await_text("#notice", "agent does not answer")

    lab.desk.start()
    page.await_text("#live", "Live")
    page.await_text(f"{row(job)} .state.good", "running")
    lab.cluster.await_health()


def test_a_tab_that_was_left_for_an_hour_blames_no_agent(lab):
    page = lab.open()
    page.await_text("#live", "Live")
    page.set_hidden(True)
    drawn_an_hour_on = """(() => {
      const real = Date.now;
      Date.now = () => real.call(Date) + 3600e3;
      dispatchEvent(new Event("hashchange"));
      Date.now = real;
      return live.textContent;
    })()"""
    page.await_true(f"{drawn_an_hour_on} === 'Connecting…'")
    page.set_hidden(False)
    page.await_text("#live", "Live")


@pytest.mark.variant
def test_a_page_whose_agent_is_frozen_does_not_stay_live(lab):
    page = lab.open()
    page.await_text("#live", "Live")
    lab.desk.freeze()
    try:
        assert AGE.search(page.await_text("#notice", "The agent on desk does not answer"))
    finally:
        lab.desk.thaw()
    page.await_text("#live", "Live")
    lab.cluster.await_health()


def test_a_page_with_an_old_token_explains_itself_and_follows_a_tab_with_the_new_one(lab):
    first, old = lab.serve()
    page = lab.open("view=queue", old)
    page.await_text("#live", "Live")
    first.terminate()
    first.wait()
    page.await_text("#notice", "`nodeagentctl dashboard` cannot be reached")

    second, new = lab.serve(urlsplit(old).port)
    page.await_text("#notice", "Open the one that it printed last")
    page.reload()
    page.await_text("#notice", "Open the one that it printed last")
    assert page.texts("#view") == []
    lab.open(url=new)
    page.await_text("#live", "Live")
    assert page.evaluate("location.href") == f"{new}#view=queue"
    second.terminate()
    second.wait()
