"""A log is labelled, stays the one that was chosen, and holds still while it is read."""

from nodeagent.client.connection import route
from tests.browser.lab import LABEL, MARKUP

FIRST_LINE_IN_VIEW = """(() => {
  const { x, y } = log.getBoundingClientRect();
  const { offsetNode, offset } = document.caretPositionFromPoint(x + 12, y + 30);
  return offsetNode.data.slice(offset).split("\\n")[0];
})()"""
LOGS_FROM_FRAMES = """
const real = fetch, frame = ([kind, offset, text]) => Uint8Array.of(
  kind.charCodeAt(0), ...Array(7).fill(0), offset, 0, 0, 0, text.length,
  ...new TextEncoder().encode(text));
fetch = async (url, more) => /logs/.test(url)
  ? new Response(new Blob(window.answer.map(frame))) : real(url, more);
"""


def test_a_gang_opens_on_the_task_that_failed_first_and_an_open_log_keeps_its_task(lab):
    fail, until_told = lab.gate()
    script = f'echo "I am $NODEAGENT_TASK"; [ $NODEAGENT_TASK = 2 ] || exec sleep 600; {until_told}'
    job = lab.desk.submit(f"{script}; exit 3", nodes=3, gpus=1, name="gang")
    lab.desk.await_state(job, "running")
    page = lab.open(f"job={job}")
    page.await_texts("#output h2, #log", ["Log of task 0, attempt 1", "I am 0\n"])

    fail.touch()
    page.await_text("#detail .state", "failed")
    page.await_text("#output a", "Task 2 failed first")
    page.reload()
    page.await_texts("#output h2, #log", ["Log of task 0, attempt 1", "I am 0\n"])

    page.open(f"{lab.url}#view=jobs")
    page.click(f'tr[data-key="{job}"] a')
    page.await_texts("#output h2, #log", ["Log of task 2, attempt 1", "I am 2\n"])
    assert page.texts("#tasks tr[aria-current] td:first-child") == ["task 2"]
    page.await_texts("#tasks tbody tr:not(.bystander) td:first-child", ["task 2"])
    page.photograph("gang")
    page.click('#tasks tr[data-key="1"] a')
    page.await_texts("#output h2, #log", ["Log of task 1, attempt 1", "I am 1\n"])
    page.press("Escape")
    page.await_text("#tabs [aria-current]", "Jobs")


def test_a_retry_leaves_the_traceback_on_the_page_and_each_attempt_can_be_opened(lab):
    fail, until_told = lab.gate()
    script = (
        f'echo "try $NODEAGENT_ATTEMPT"; [ $NODEAGENT_ATTEMPT = 1 ] || exec sleep 600; {until_told}'
    )
    job = lab.desk.submit(f"{script}; echo Traceback; exit 1", retries=1)
    page = lab.open(f"job={job}")
    page.await_text("#log", "try 1\n")

    fail.touch()
    page.await_text("#output", "A later attempt has started")
    first = ["Log of task 0, attempt 1", "try 1\nTraceback\n"]
    page.await_texts("#output h2, #log", first)
    page.click('#attempt-choices [data-key="2"]')
    page.await_texts("#output h2, #log", ["Log of task 0, attempt 2", "try 2\n"])
    page.await_text('#attempts tr[data-key="1"]', "exited with code 1")
    page.click('#attempts tr[data-key="1"] a')
    page.await_texts("#output h2, #log", first)


def test_text_holds_still_while_it_is_read_and_follows_again_from_the_end(lab):
    (more, until_more), (last, until_last) = lab.gate(), lab.gate()
    script = f"seq 20000; {until_more}; seq 20001 45000; {until_last}; echo end; sleep 600"
    job = lab.desk.submit(script)
    lab.desk.await_job(job, lambda _: "20000" in lab.desk.output(job, tail=10))
    page = lab.open(f"job={job}")
    page.await_text("#log", "\n20000\n")
    page.evaluate("log.scrollTop = 5000; getSelection().selectAllChildren(log.children[1])")
    reading = f"[{FIRST_LINE_IN_VIEW}, getSelection().toString()]"
    before = page.evaluate(reading)

    more.touch()
    page.await_text("#log", "\n45000\n")
    assert page.evaluate(reading) == before and before[0].isdigit() and before[1]

    page.evaluate("getSelection().empty(); log.scrollTop = log.scrollHeight")
    last.touch()
    assert "\n20000\n" not in page.await_text("#log", "\n45000\nend\n")
    assert page.evaluate("log.scrollHeight - log.scrollTop - log.clientHeight") < 2
    page.click("#log-note a")
    page.await_true("document.getElementById('log').textContent.startsWith('1\\n2\\n')")


def test_names_labels_commands_and_output_stay_text(lab):
    output = f"\x1b[31mred\x1b[0m\n1%\r100%\n\x1b]0;title\x07\u202e{MARKUP}\n"
    command = ["sh", "-c", 'head -c 900000 /dev/zero | tr "\\0" x; echo; printf %s "$0"', output]
    job = lab.desk.client.post("/v1/jobs", {"command": command, "name": MARKUP})["id"]
    lab.desk.await_state(job, "succeeded")
    page = lab.open()
    page.await_text("#hosts", LABEL)
    page.click('.host[data-key="desk"]')
    page.await_text("#detail", LABEL)
    page.search(MARKUP)
    page.await_texts("#jobs td.name", [MARKUP])
    page.click("#jobs td.name a")
    page.await_text("#detail h2", MARKUP)
    page.await_text("#log", f"x\nred\n100%\n\\x1b]0;title\\x07\\u202e{MARKUP}\n")
    page.await_text("#log-note", "The start of the log is left out")
    assert page.texts("img") == []
    assert page.evaluate("document.title").endswith("lab · nodeagent")


def test_a_line_that_is_cut_says_so(lab):
    job = lab.desk.submit('head -c 70000 /dev/zero | tr "\\0" x')
    lab.desk.await_state(job, "succeeded")
    page = lab.open(f"job={job}&more=1")
    page.await_text("#log", "[nodeagent: the start of this line is left out] xxx")


def test_a_gap_from_the_ledger_is_filled_when_the_host_answers(lab):
    job, _ = lab.desk.start_sleeper()
    page = lab.open()
    page.await_text("#live", "Live")
    page.evaluate(f"{LOGS_FROM_FRAMES} window.answer = []; location.hash = 'job={job}'")
    gap = "\n[nodeagent: output is missing here: 1 bytes]\n"
    for frames, text in [
        ([["1", 0, "a"]], "a"),
        ([["r", 0, "away"], ["1", 2, "c"]], f"a{gap}c"),
        ([["1", 0, "abc"]], "abc"),
    ]:
        page.evaluate(f"window.answer = {frames}")
        page.set_hidden(False)
        page.await_texts("#log", [text])


def test_someone_who_is_no_admin_sees_anothers_job_and_is_told_why_not_its_log(lab):
    job = lab.desk.submit("echo $((6000 + 789))", name="of-root")
    own = lab.submit_as_nobody(name="of-nobody", gpus=64)
    lab.desk.await_state(job, "succeeded")
    page = lab.open(f"job={job}", lab.serve(as_nobody=True)[1])
    page.await_text("#detail h2", "of-root")
    page.await_text("#log-note .bad", "root")
    assert page.texts("#log") == [""]
    page.set_hidden(True)
    page.evaluate("const real = fetch; asked = 0; fetch = (...given) => (asked++, real(...given))")
    page.set_hidden(True)
    assert page.evaluate("asked") == 0
    page.set_hidden(False)
    page.evaluate("location.hash = 'view=jobs&mine=1&state=pending,succeeded'")
    page.await_text(f'tr[data-key="{own}"]', "of-nobody")
    assert set(page.texts('#jobs td[data-label="Owner"]')) == {"nobody"}


def test_the_log_of_a_replaced_copy_stays_open_and_leads_to_the_new_one(lab):
    keys = {"name": "web", "service": True, "update": "start-first", "health_cmd": "true"}
    job = lab.desk.client.post(route("apply"), keys | {"command": "echo old; sleep 600"})["id"]
    lab.desk.await_job(job, lambda it: it["tasks"][0]["ready"])
    page = lab.open(f"job={job}")
    page.await_text("#log", "old\n")

    lab.desk.client.post(route("apply"), keys | {"command": "echo new; sleep 600"})
    page.await_text('#tasks tr[data-key="0"]', "cancelled")
    page.await_text("#log", "old\n")
    page.click('#tasks tr[data-key="1"] a')
    page.await_text("#log", "new\n")
    lab.desk.ctl("cancel", job)
