"""A sweep as a grid of tasks."""

from nodeagent.client.connection import route

SCRIPT = 'echo "I am $NODEAGENT_TASK"; case $NODEAGENT_TASK in *317|*437) exit 1;; esac'


def held_sweep(agent, array, script, **keys):
    """It waits for a job that cannot run, until that is cancelled."""
    blocker = agent.submit("true", gpus=64)
    return blocker, agent.submit(script, array=array, after_any=[blocker], **keys)


def run_all_but(agent, blocker, job, tasks):
    agent.client.post(route("jobs", job, "tasks", "cancel"), {"tasks": tasks})
    agent.client.post(route("jobs", blocker, "cancel"))


def test_each_task_of_a_sweep_is_shown_and_the_failed_ones_are_counted_and_marked(lab):
    blocker, job = held_sweep(lab.desk, 500, SCRIPT, gpus=1, name="sweep")
    page, row = lab.open("view=jobs&search=sweep"), f'tr[data-key="{job}"]'
    page.await_text(row, "500 pending")
    assert page.texts(f'{row} [data-label="GPUs"]') == ["1"]

    run_all_but(lab.desk, blocker, job, "0-315,320-435,440-499")
    lab.desk.await_state(job, "failed")
    page.reload()
    page.await_text(row, "2 failed · 6 succeeded · 492 cancelled")
    assert page.texts(f'{row} [data-label="GPUs"]') == ["1"]
    page.click(f"{row} a")
    page.await_count(".cells.tasks a", 500)
    assert page.texts("#failed a") == ["317", "437"]
    assert page.texts(".cells.tasks .is-failed") == ["✕", "✕"]
    page.await_texts("#output h2, #log", ["Log of task 317, attempt 1", "I am 317\n"])
    page.click('.cells.tasks [data-key="437"]')
    page.await_texts("#output h2, #log", ["Log of task 437, attempt 1", "I am 437\n"])
    page.photograph("sweep")

    # The whole grid is one stop for the Tab key.
    page.evaluate("document.querySelector('#failed a:last-child').focus()")
    page.press("Tab", "ArrowRight", "Enter")
    page.await_texts("#output h2, #log", ["Log of task 438, attempt 1", "I am 438\n"])
    assert page.evaluate("document.activeElement.ariaLabel") == "Task 438: succeeded"
    page.press("Tab")
    assert page.evaluate("document.activeElement.closest('.cells')") is None


def test_a_sweep_of_a_hundred_thousand_leads_to_any_task(lab):
    script = f"{SCRIPT}; [ $NODEAGENT_TASK -lt 90000 ] || exec sleep 600"
    blocker, job = held_sweep(lab.desk, "0-99999%2", script)
    run_all_but(lab.desk, blocker, job, "0-315,318-70436,70439-89999")
    lab.desk.await_job(job, lambda it: it["counts"]["failed"] == 2)
    page = lab.open(f"job={job}")
    page.await_text(
        "#tasks .heading", "100,000 tasks2 failed · 2 succeeded · 2 running · 9,998 pending"
    )
    page.await_texts("#failed a", ["317", "70437"])
    assert "after the end of" not in page.await_text("#detail")
    assert (len(page.texts(".block")), page.texts(".block b")) == (100, ["✕", "✕"])

    page.click('.block[data-key="70000"]')
    page.click('.cells.tasks [data-key="70438"]')
    page.await_texts("#output h2, #log", ["Log of task 70438, attempt 1", "I am 70438\n"])
    page.reload()
    page.await_texts("#output h2, #log", ["Log of task 70438, attempt 1", "I am 70438\n"])
    page.await_text("#open-block", "70000 to 70999")
    page.photograph("large-sweep")
    page.click('.block[data-key="99000"]')
    page.click('.cells.tasks [data-key="99999"]')
    page.await_text("#output", "Task 99999 has not started")
