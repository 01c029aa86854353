"""The search, the queue and usage."""

import json
import time
from datetime import datetime

from nodeagent.client.connection import route

LONG = "llama-70b-sft-lr2e-5-bs512-warmup2000-cosine-packed-flash-seed"
ALL_IN_SIGHT = """
[...document.querySelectorAll("td.name a, .one-line span:last-child")].every((it) => {
  const text = document.createRange();
  text.selectNodeContents(it);
  return text.getBoundingClientRect().right <= it.closest("td").getBoundingClientRect().right + 1;
})"""


def submit_all(agent, names, **keys):
    jobs = [{"command": ["true"], "name": name, **keys} for name in names]
    return agent.client.post(route("batches"), {"jobs": jobs})["jobs"]


def test_a_search_finds_any_job_however_deep_in_the_queue_or_the_past(lab):
    desk = lab.desk
    desk.await_state(desk.submit("true", name="long-ago"), "succeeded")
    submit_all(desk, [f"since-{number}" for number in range(60)], gpus=64)
    desk.client.post(route("cancel-mine"))
    submit_all(desk, [f"queued-{number:03}" for number in range(300)], gpus=64)
    page = lab.open()
    page.await_text("#live", "Live")

    page.search("queued-250")
    page.await_texts("#jobs td.name", ["queued-250"])
    page.search("LONG-ago succeeded")
    page.await_texts("#jobs td.name", ["long-ago"])
    page.search("no-such-thing")
    page.await_text("#jobs", "No job matches")
    page.search("gpu-02")
    page.await_texts("#hosts b", ["gpu-02"])

    page.search("since-")
    page.await_texts("#jobs td.name", [f"since-{number}" for number in range(59, 9, -1)])
    page.click("#next-page")
    rest = [f"since-{number}" for number in range(9, -1, -1)]
    page.await_texts("#jobs td.name", rest)
    page.reload()
    page.await_texts("#jobs td.name", rest)
    assert (page.evaluate("search.value"), page.texts("#next-page")) == ("since-", [])


def test_the_queue_is_in_order_and_says_what_each_job_waits_for(lab):
    desk, whole_host = lab.desk, {"gpus": 8, "node": "gpu-01", "timeout": "2h"}
    running, _ = desk.start_sleeper(name="incumbent", **whole_host)
    later = desk.submit("true", name="later", **whole_host)
    desk.submit("true", name="urgent", priority=5, **whole_host)
    desk.submit("true", name="filler", preemptible=True, priority=-1, **whole_host)
    desk.submit("true", name="next-stage", after=[later])
    desk.client.post(route("jobs", desk.submit("true", name="paused", **whole_host), "hold"))
    page = lab.open("view=queue")

    page.await_texts("#queue td.name", ["urgent", "later", "filler preemptible"])
    assert page.texts("#queue td.place") == ["1", "2", "3"]
    page.await_text("#queue tbody tr:first-child .waits", "behind incumbent")
    starts = page.await_text("#queue tbody tr:first-child .start", "in ")
    assert starts.split()[1] in ("2h1m", "2h", "1h59m", "1h58m")
    page.await_texts("#aside td.name", ["paused held", "next-stage"])
    page.await_text("#aside .waits", "after the success of later")
    page.photograph("queue")
    lab.submit_as_nobody(name="of-nobody", **whole_host)
    page.open(f"{lab.url}#view=queue&owner=nobody")
    page.await_texts("#queue td.name", ["of-nobody"])
    page.click("#queue .chip")
    page.await_count("#queue td.name", 4)
    page.click(f'#queue .waits a[href="#job={running}"]')
    page.await_text("#detail h2", "incumbent")


def test_time_spent_running_is_not_time_waited(lab):
    job = lab.desk.job(lab.desk.submit("true", gpus=64))
    one, two, three, four = (f"2020-01-01T0{hour}:00:00Z" for hour in "1234")
    fresh = job | {"submitted_at": one, "as_of": four, "reason": job["reason"] | {"since": one}}
    begun = fresh | {"started_at": two}
    preempted = begun | {"id": "a", "reason": job["reason"] | {"since": three}}
    jobs = json.dumps([fresh, preempted, begun | {"id": "b", "array": "0-9"}])
    page = lab.open("view=jobs")
    page.await_text("#live", "Live")
    page.evaluate(
        "const real = fetch; fetch = async (url, more) => /order=queue/.test(url)"
        f"  ? Response.json({jobs}) : real(url, more); location.hash = 'view=queue'"
    )
    page.await_texts("#queue td.time", ["3h", "1h", "\N{EN DASH}"])


def test_long_names_and_commands_that_differ_at_the_end_can_be_told_apart(lab):
    for seed in "12":
        command = ["python", "train.py", *["--some-long-flag=1"] * 30, f"--seed={seed}"]
        job = lab.desk.client.post(
            route("jobs"), {"command": ["true", *command], "name": LONG + seed}
        )
        lab.desk.await_state(job["id"], "succeeded")
    page = lab.open(f"view=jobs&search={LONG}")
    page.await_texts("#jobs td.name", [f"{LONG}2", f"{LONG}1"])
    assert [text[-8:] for text in page.texts(".one-line span:last-child")] == [
        "--seed=2",
        "--seed=1",
    ]
    for width in (1400, 800, 400):
        page.resize(width, 800)
        assert page.evaluate(ALL_IN_SIGHT), width
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), width


def test_times_go_by_the_clusters_clock(lab):
    began = time.time()
    job, _ = lab.desk.start_sleeper()
    page = lab.open(f"job={job}")
    assert abs(page.await_true("Date.now()") / 1000 - began) > 24 * 3600
    submitted = datetime.fromisoformat(lab.desk.job(job)["submitted_at"])
    # A date comes before the time only if it is not today's.
    facts = page.await_text("#detail p", f"{submitted:%H:%M:%S}")
    assert f"submitted {submitted:%H:%M:%S}" in facts or time.gmtime().tm_mday != submitted.day
    ran = facts.partition("· time ")[2].split()[0]
    assert "h" not in ran and "d" not in ran


def test_usage_has_a_chart_and_a_table_for_the_day_and_for_the_week(lab):
    desk = lab.desk
    desk.start_sleeper(gpus=8)

    def is_counted(_):
        return any(desk.client.get(route("usage", "series"))["owners"].get("root", ()))

    desk.await_job(desk.start_sleeper(gpus=8)[0], is_counted)
    page = lab.open("view=usage")
    for period in ("#usage-1d", "#usage-7d"):
        page.await_text(f"{period} figcaption", "root")
        page.await_text(f"{period} rect title", "root")
        page.await_text(f'{period} tr[data-key="root"]', "100%")
        assert page.texts(f"{period} .scale span")[0] == "25"
    page.click('#usage-7d tr[data-key="root"] a')
    page.await_text("#jobs .chip[aria-current]", "Of root")
