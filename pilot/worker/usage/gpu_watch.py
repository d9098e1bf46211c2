"""Follows the runs' use of GPUs, and acts when one has taken memory that another needed."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from pilot.hardware.nvml import Card
from pilot.model.matching import Request
from pilot.model.units import PARTS, total
from pilot.protocol import messages as m
from pilot.worker.process.process_set import ProcessSet
from pilot.worker.process.supervisor import Supervisor
from pilot.worker.usage.gpu_blame import GpuBlame, Holder, Sharer, named, says_out_of_memory
from pilot.worker.usage.gpu_owners import Part, divide
from pilot.worker.usage.gpu_reader import GpuReader, Reading
from pilot.worker.usage.meters import SHORTEST_RUN, Meters

_READING_PATIENCE = 5.0


@dataclass(slots=True)
class _Suspect:
    """A run that has failed for lack of memory, and whose report waits."""

    ended: m.Ended
    sharer: Sharer
    failed: float
    is_judged: bool = False
    awaited: ProcessSet | None = None  # the culprit, which a rerun must not meet again


class GpuWatch:
    def __init__(
        self,
        reader: GpuReader,
        supervisor: Supervisor,
        meters: Meters,
        report: Callable[[m.Ended], None],
    ) -> None:
        self._reader, self._supervisor, self._meters = reader, supervisor, meters
        self._report = report
        self._blame = GpuBlame()
        self._suspects: list[_Suspect] = []
        self._last_read = 0.0

    def tick(self, now: float) -> None:
        if reading := self._reader.take(now):
            began = time.thread_time()
            self._note(reading)
            self._reader.charge(time.thread_time() - began)
        if self._suspects:
            self._review_suspects(now)
        unjudged = [each.sharer.run for each in self._suspects if not each.is_judged]
        if (unjudged or now >= self._reader.due) and not self._reader.has_failed:
            sets = self._supervisor.process_sets
            runs = [p.run for p in sets if p.since is not None and now - p.since >= SHORTEST_RUN]
            if gpus := {gpu for run in (*runs, *unjudged) for gpu in run.gpus}:
                self._reader.ask(gpus, now)

    def ended(self, ended: m.Ended, run: m.Run, request: Request, since: float, now: float) -> None:
        """Passes the report on, at once or when it is clear who is to blame."""
        fraction = _fraction(request.gpus)
        if fraction == 1 or not run.gpus:
            self._report(ended)
            return
        measured = ended.measured or m.Measured()
        own = Holder(run, measured.peak_gpu_mem or 0, measured.gpu_mem or 0)
        if own.share and own.excess > 0:
            ended = ended._replace(message=ended.message or f"it held {own.described}")
        elif ended.reason == m.EXIT and ended.exit_code and not ended.shortage:
            marks = (each.mark for each in self._supervisor.process_sets if each.run.id == run.id)
            sharer = Sharer(run, fraction, since, next(marks, None))
            if says_out_of_memory(ended):
                self._suspects.append(_Suspect(ended, sharer, now))
                return
            if culprit := self._blame.culprit(sharer, now):
                remark = f"meanwhile {named(culprit.run)} held {culprit.described}"
                ended = ended._replace(message=ended.message or remark)
        self._report(ended)

    def _note(self, reading: Reading) -> None:
        self._last_read = reading.time
        users = [each for each in self._supervisor.process_sets if each.run.gpus]
        parts: dict[ProcessSet, list[tuple[Part, int | None]]] = defaultdict(list)
        for gpu, card in reading.cards.items():
            owners = [each for each in users if gpu in each.run.gpus]
            holders = []
            for owner, part in divide(card, owners, self._supervisor.process_set_of).items():
                share = _share(card, owner)
                parts[owner].append((part, share))
                if part.mem and share:
                    holders.append(Holder(owner.run, part.mem, share, owner.mark))
            if card.total:
                self._blame.note(gpu, card.total, card.used or 0, holders, reading.time)
        for owner, found in parts.items():
            meter = self._meters.of(owner, reading.time)
            if meter and len(found) == len(owner.run.gpus) and not owner.is_ending:
                busy, mem = total(p.busy for p, _ in found), total(p.mem for p, _ in found)
                meter.add_gpus(busy, mem, total(share for _, share in found), reading.time)

    def _review_suspects(self, now: float) -> None:
        for suspect in list(self._suspects):
            is_hopeless = self._reader.has_failed or now - suspect.failed > _READING_PATIENCE
            if not suspect.is_judged and (self._last_read >= suspect.failed or is_hopeless):
                self._judge(suspect, now)
            if suspect.is_judged and suspect.awaited not in self._supervisor.process_sets:
                self._suspects.remove(suspect)
                self._report(suspect.ended._replace(age=now - suspect.failed))

    def _judge(self, suspect: _Suspect, now: float) -> None:
        suspect.is_judged, victim = True, suspect.sharer.run
        if not (culprit := self._blame.culprit(suspect.sharer, suspect.failed)):
            return
        suspect.ended = suspect.ended._replace(
            reason=m.WORKER_LOST,  # as for a victim of the kernel's, so it costs no retry
            message=f"its GPU on {os.uname().nodename} ran out of memory, since "
            f"{named(culprit.run)} held {culprit.described}",
        )
        sets = (each for each in self._supervisor.process_sets if each.mark == culprit.mark)
        # The card need not be full any more, since other victims may have left it too.
        holder = self._blame.still_over(victim.gpus[0], culprit.mark, suspect.failed)
        if holder and (processes := next(sets, None)):
            suspect.awaited = processes
            if not processes.is_ending:
                self._end_culprit(processes, holder, suspect, now)

    def _end_culprit(
        self, processes: ProcessSet, holder: Holder, suspect: _Suspect, now: float
    ) -> None:
        harm = f"{named(suspect.sharer.run)} ran out of it on {os.uname().nodename}"
        if holder.is_heir or (processes.since or 0.0) > suspect.failed:
            # This call is not the one that took the memory, so it runs again at no cost.
            message = f"an earlier call left its process with {holder.described}, and so {harm}"
            processes.report(m.WORKER_LOST, message)
            return
        if meter := self._meters.of(processes, now, at_once=True):
            meter.is_over_share = True
            meter.add_gpus(None, holder.mem, holder.share, now)
        processes.report(m.MEMORY, f"It held {holder.described}, and so {harm}.")


def _fraction(parts: int) -> float:
    """Of each of its GPUs. A request for all of a node's has 0 parts."""
    return min(parts or PARTS, PARTS) / PARTS


def _share(card: Card, owner: ProcessSet) -> int | None:
    return card.total and int(card.total * _fraction(owner.gpu_parts))
