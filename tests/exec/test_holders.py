"""The process that holds an `exec` session, and the rules by which its frames arrive once."""

import asyncio
import contextlib
import random

import pytest

from nodeagent import frames
from nodeagent.exec import process, session_channel
from nodeagent.exec.holder import link as holder_link
from nodeagent.exec.holder.link import NotHeld
from nodeagent.exec.holder.wire import SessionRequest
from nodeagent.exec.racing import first_of
from nodeagent.exec.session_channel import BadFrame, SessionChannel
from nodeagent.model.launch import TaskSession
from tests.exec.rig import is_alive, job
from tests.waiting import wait_for


@pytest.fixture
def hold(rig):
    """Starts a session, and gives its link and the first line of its output."""
    key = rig.start(job("sleep 600"))
    rig.running(key)
    links = []

    async def start(script, user, secret, **more):
        request = SessionRequest(["sh", "-c", script], **more)
        link = await rig.executor.holders.start(rig.executor.running(key), request, user, secret)
        links.append(link)
        await link.send(frames.ACK + b"0")
        while (frame := await link.receive())[:1] != frames.STDOUT:
            pass
        return link, frame[1:]

    yield lambda *what, **more: rig.wait(start(*what, **more))
    for link in links:
        with contextlib.suppress(ConnectionError):
            rig.wait(hang_up(link))


async def hang_up(link):
    with contextlib.closing(link):
        await link.send(frames.HANG_UP)
        while await link.receive() is not None:
            pass


async def close(link):
    link.close()


def test_a_command_is_ended_when_nobody_comes_back(rig, hold):
    link, pid = hold("echo $$; exec sleep 600", "alice", "secret", resume_within=0.1)
    assert is_alive(int(pid))
    rig.wait(close(link))
    wait_for(lambda: not is_alive(int(pid)), "the command's end")


def test_a_task_with_a_session_ends_when_nobody_comes_or_comes_back(rig, monkeypatch):
    left = rig.start(job("echo up; sleep 600", session=TaskSession()))
    attempt = wait_for(lambda: rig.call(rig.executor.awaiting_client, left), "the task to wait")

    async def attach_and_leave():
        request = SessionRequest(is_the_task=True, resume_within=0.1)
        link = await rig.executor.holders.start(attempt, request, "alice", "secret")
        with contextlib.closing(link):
            await link.send(frames.ACK + b"0")
            while await link.receive() != frames.STDOUT + b"up\n":
                pass

    rig.wait(attach_and_leave())
    assert "had no client for" in rig.ended(left).reason.message

    monkeypatch.setattr(process, "ATTACH_WITHIN_SECONDS", 0.1)
    never = rig.ended(rig.start(job("true", session=TaskSession())))
    assert (never.reason.code, never.started_at) == ("not_attached", None)


def test_only_its_user_can_resume_a_session_and_only_with_its_secret(rig, hold):
    _, pid = hold("echo $$; exec sleep 600", "alice", "secret")
    holders = rig.executor.holders
    for user, secret in (("bob", "secret"), ("root", "secret"), ("alice", "guess")):
        assert rig.wait(holders.resume(user, secret)) is None
    rig.wait(hang_up(rig.wait(holders.resume("alice", "secret"))))
    wait_for(lambda: not is_alive(int(pid)), "the command's end")


def test_one_user_cannot_use_up_the_holders(hold, monkeypatch):
    monkeypatch.setattr(holder_link, "MOST_FOR_A_USER", 1)
    hold("echo", "alice", "first")
    with pytest.raises(NotHeld):
        hold("echo", "alice", "second")
    hold("echo", "bob", "first")


@pytest.mark.parametrize("seed", range(5))
def test_frames_arrive_once_and_in_order_whatever_a_break_loses(seed, monkeypatch):
    monkeypatch.setattr(session_channel, "WINDOW_BYTES", 1000)
    chance = random.Random(seed)
    sent = [frames.STDIN + chance.randbytes(chance.randrange(200)) for _ in range(300)]

    async def dawdle():
        for _ in range(chance.randrange(8)):
            await asyncio.sleep(0)

    async def carry(sender, receiver):
        """Ends early, with frames on their way."""
        wire = asyncio.Queue()

        async def deliver():
            for _ in range(chance.randrange(40)):
                await dawdle()
                receiver.receive(await wire.get())

        await first_of(sender.send_for_ever(wire.put), deliver())

    async def connect(one, other):
        while True:
            await first_of(carry(one, other), carry(other, one))

    async def talk(end):
        async def put():
            for frame in sent:
                await end.put(frame)

        putting = asyncio.ensure_future(put())
        for frame in sent:
            assert await end.peek() == frame
            await dawdle()
            end.used()
        await putting

    async def run():
        ends = SessionChannel(), SessionChannel()
        async with asyncio.timeout(60):
            await first_of(connect(*ends), asyncio.gather(*map(talk, ends)))

    asyncio.run(run())


@pytest.mark.parametrize("frame", [b"A1", b"N1", b"A", b"N-1", b"A" + b"9" * 5000], ids=len)
def test_a_count_that_cannot_be_true_is_refused(frame):
    with pytest.raises(BadFrame):
        SessionChannel().receive(frame)
