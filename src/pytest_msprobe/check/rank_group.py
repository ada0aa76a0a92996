"""The ranks of one test, and how they tell each other things without ever waiting for good."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from pytest_msprobe.frameworks.protocol import Network

BEAT = 0.25  # seconds between a rank's signs of life
SILENCE = 15.0  # a rank that gives none for this long is dead
STUCK = 3.0  # a collective that lasts this long, while one of its ranks is at a meeting, waits for that one
GRACE = 10.0  # how long a rank that has failed waits for one that is in no check
_PART = 4 << 20  # a TCPStore takes 8 MB at most


class _Beat(msgspec.Struct):
    count: int
    unfinished: dict[str, int]  # by group, the number of the collective that is under way


class _Message(msgspec.Struct):
    error: str = ""
    parts: int = 0


@dataclass
class Meeting:
    said: dict[int, bytes] = field(default_factory=dict)
    absent: dict[int, str] = field(default_factory=dict)  # with what became of each

    def absences(self) -> str:
        return "; ".join(f"rank {rank} {why}" for rank, why in sorted(self.absent.items()))


class Team:
    def __init__(self, network: Network, test: str, timeout: float) -> None:
        """``test`` is the same on every rank, and has not been used before."""
        self.network = network
        self.rank = network.rank
        self.size = network.size
        self._prefix = f"pytest-msprobe/{test}"
        self._timeout = timeout
        self._heard: dict[int, tuple[int, float]] = {}
        self._stuck: dict[tuple[str, int, str, int], float] = {}
        self.failed_at: float | None = None
        self._lost: dict[int, str] = {}
        self._over = threading.Event()
        self._severed = False
        self._pulse = threading.Thread(target=self._keep_beating, name="pytest-msprobe-pulse", daemon=True)
        self._beats = 0
        self._beat()
        self._pulse.start()

    def _beat(self) -> None:
        self._beats += 1
        with suppress(ConnectionError):
            channels = self.network.unfinished()
            launched = self.network.launched()
            beat = msgspec.msgpack.encode(
                _Beat(self._beats, {channel: launched[channel] for channel in channels})
            )
            self.network.put(f"{self._prefix}/beat/{self.rank}", beat)
            if not self._severed and self.network.get(f"{self._prefix}/severed"):
                self._sever()

    def _keep_beating(self) -> None:
        while not self._over.wait(BEAT):
            self._beat()

    def _sever(self) -> None:
        """Collectives that wait for a rank which will never come now fail, and so do all later ones."""
        self._severed = True
        with suppress(ConnectionError):
            self.network.put(f"{self._prefix}/severed", b"1")
        self.network.sever()

    def meet(
        self, topic: str, data: bytes = b"", *, error: str = "", among: Collection[int] | None = None
    ) -> Meeting:
        """Say ``data``, or that this rank has failed, and hear what the ranks ``among`` say."""
        meeting = Meeting()
        started = time.monotonic()
        self.failed_at = self.failed_at or (time.time() if error else None)
        waiting = set(range(self.size) if among is None else among) - {self.rank}
        if among is None or self.rank in among:
            meeting.absent |= {self.rank: error} if error else {}
            meeting.said |= {} if error else {self.rank: data}
        try:
            self._say(topic, data, error)
            while waiting := {rank for rank in waiting if not self._hear(topic, rank, meeting)}:
                waited = time.monotonic() - started
                for rank in sorted(waiting):
                    if why := self._lost.get(rank) or self._trouble(topic, rank, waited, failed=bool(error)):
                        if not self._hear(topic, rank, meeting):
                            meeting.absent[rank] = why
                        waiting.remove(rank)
                time.sleep(min(0.002 + waited / 20, 0.1))
        except ConnectionError:
            meeting.absent |= dict.fromkeys(
                waiting - meeting.said.keys(), "is out of reach: the store is gone"
            )
        return meeting

    def _say(self, topic: str, data: bytes, error: str) -> None:
        key = f"{self._prefix}/{topic}/{self.rank}"
        parts = math.ceil(len(data) / _PART)
        for part in range(parts):
            self.network.put(f"{key}/{part}", data[part * _PART : (part + 1) * _PART])
        self.network.put(key, msgspec.msgpack.encode(_Message(error, parts)))

    def _message(self, topic: str, rank: int) -> _Message | None:
        found = self.network.get(f"{self._prefix}/{topic}/{rank}")
        return None if found is None else msgspec.msgpack.decode(found, type=_Message)

    def _hear(self, topic: str, rank: int, meeting: Meeting) -> bool:
        if (message := self._message(topic, rank)) is None:
            return False
        if message.error:
            meeting.absent[rank] = message.error
        else:
            parts = (self.network.get(f"{self._prefix}/{topic}/{rank}/{n}") for n in range(message.parts))
            meeting.said[rank] = b"".join(part or b"" for part in parts)
        return True

    def _trouble(self, topic: str, rank: int, waited: float, *, failed: bool) -> str | None:
        """Why it is no use waiting for the rank."""
        if end := self._message("end", rank):
            return end.error or "ended the test without this check; to watch some ranks only, pass ranks="
        found = self.network.get(f"{self._prefix}/beat/{rank}")
        now = time.monotonic()
        beat = None if found is None else msgspec.msgpack.decode(found, type=_Beat)
        if beat and self._heard.get(rank, (-1, now))[0] != beat.count:
            self._heard[rank] = beat.count, now
        if beat and now - self._heard[rank][1] > SILENCE:
            self._lost[rank] = f"has died: it gave no sign of life for {SILENCE:g} seconds"
        elif waited > self._timeout:
            self._lost[rank] = f"did not get here within rank_timeout, {self._timeout:g} seconds"
        elif (beat and self._waits_for_us(topic, rank, beat, now)) or (
            failed and not beat and waited > GRACE
        ):
            if not self._severed and self._message(topic, rank) is None:
                self._sever()
            return None if beat else "is not in this test's checks"  # once released, it speaks for itself
        else:
            return None
        self._sever()
        return self._lost[rank]

    def _waits_for_us(self, topic: str, rank: int, beat: _Beat, now: float) -> bool:
        """The counts tell a collective that is only slow, or a message that has not been picked up yet."""
        own = self.network.launched()
        for channel, count in beat.unfinished.items():
            ours = str(self.rank) in channel.replace(">", ",").split(",") and count > own.get(channel, 0)
            if ours and now - self._stuck.setdefault((topic, rank, channel, count), now) > STUCK:
                return True
        return False

    def leave(self, error: str, *, wait: bool) -> str:
        """At the end of the test. Returns what became of the other ranks, if any of them failed."""
        try:
            meeting = self.meet("end", error=error, among=None if wait else ())
            with suppress(ConnectionError):
                self._say("gone", b"", "")
                deadline = time.monotonic() + 2
                others = set(range(1, self.size)) - self._lost.keys() if wait and not self.rank else set()
                while others and time.monotonic() < deadline:  # the store may live in this process
                    others = {rank for rank in others if not self._message("gone", rank)}
                    time.sleep(0.002)
            meeting.absent.pop(self.rank, None)
            return meeting.absences()
        finally:
            self._over.set()
            self._pulse.join(5)
            self.network.close()
