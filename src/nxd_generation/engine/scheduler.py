"""Gives slots to requests, first come first served. It holds no tensors and never takes a slot back."""

import heapq
from collections import deque

from .request import Request


class Scheduler:
    """Without `refills`, waiting requests start only when every slot is free."""

    def __init__(self, num_slots: int, refills: bool = True) -> None:
        self.refills = refills
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.free = list(range(num_slots))  # a heap: the lowest slots let decode use the smallest batch bucket

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def admit(self) -> list[Request]:
        if self.running and not self.refills:
            return []
        admitted = [self.waiting.popleft() for _ in range(min(len(self.waiting), len(self.free)))]
        for request in admitted:
            request.slot = heapq.heappop(self.free)
        self.running += admitted
        return admitted

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            heapq.heappush(self.free, request.slot)
        elif request in self.waiting:
            self.waiting.remove(request)
