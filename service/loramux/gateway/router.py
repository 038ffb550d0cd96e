"""Which of a base's replicas gets a job.

Each adapter has its own order of the replicas, the same on every gateway, and a job goes to the first that has room
for it. So an adapter is loaded on one replica, and a hot one on the same second and third each time. A chat first
tries the replica that answered its last turn, whose prefix cache has it.
"""

import zlib
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from loramux.jobs import Job
from loramux.parameters import Chat

_BALANCE = 1.15  # a replica is busy with more than this many times the mean load
# Moving may cost a load, and evict another adapter. So a job stays on a busy replica until that is this many of its
# like further ahead, unless its own adapter is what makes the replica busy.
_PATIENCE_JOBS = 8
_LEAST_PATIENCE, _MOST_PATIENCE = 256, 2048  # tokens, since a load takes as long whatever the job's size
_HOT_SHARE = 1 / 3  # of a replica's tokens
_REMEMBERED_CHATS = 100_000
_PRIME = 2**61 - 1


@dataclass(eq=False)
class ReplicaLoad:
    """Tokens are those expected of the jobs that have not ended."""

    name: str
    own: int = 0  # from this gateway
    others: int = 0  # from the other gateways, as the replica last reported
    by_adapter: Counter[int] = field(default_factory=Counter)  # `own`, by `adapter_key`
    seed: int = field(init=False)

    def __post_init__(self) -> None:
        self.seed = zlib.crc32(self.name.encode())

    def add(self, job: Job, tokens: int) -> None:
        """Negative for a job that has ended."""
        key = adapter_key(job)
        self.own += tokens
        self.by_adapter[key] += tokens
        if not self.by_adapter[key]:
            del self.by_adapter[key]


class Router:
    def __init__(self) -> None:
        self._chats: OrderedDict[int, str] = OrderedDict()  # replicas' names, the longest unused first

    def choose(
        self, replicas: Sequence[ReplicaLoad], job: Job, tokens: int, last_turn: int | None
    ) -> ReplicaLoad:
        key = adapter_key(job)
        busy = _BALANCE * (sum(one.own + one.others for one in replicas) + tokens) / len(replicas)
        too_busy = busy + min(max(_PATIENCE_JOBS * tokens, _LEAST_PATIENCE), _MOST_PATIENCE)
        if last_turn is not None and (last := self._chats.get(last_turn)):
            for one in replicas:
                if one.name == last and one.own + one.others <= too_busy:
                    return one

        def has_room(one: ReplicaLoad) -> bool:
            # The other gateways' jobs are taken to be for the same mix of adapters.
            load, share = one.own + one.others, one.by_adapter[key] / (one.own or 1)
            hot = share > _HOT_SHARE and share * load > 2 * tokens
            return load <= (busy if hot else too_busy)

        # Rendezvous hashing. Some replica is at or below the mean. `hash` of a pair would spread adapters unevenly.
        return max(filter(has_room, replicas), key=lambda one: (one.seed ^ key) ** 3 % _PRIME)

    def remember(self, turn: int, replica: str) -> None:
        self._chats[turn] = replica
        self._chats.move_to_end(turn)
        if len(self._chats) > _REMEMBERED_CHATS:
            self._chats.popitem(last=False)


def adapter_key(job: Job) -> int:
    """A tenant's use of the bare base counts as an adapter, since it has a prefix cache of its own."""
    return zlib.crc32(f"{job.tenant}{job.digest}".encode())


def chat_turns(job: Job) -> tuple[int | None, int | None]:
    """Hashes of a chat's messages before its last reply, which its last turn sent, and of all of them."""
    chat = job.inputs[0]
    if not isinstance(chat, Chat):
        return None, None
    last_turn, so_far = None, adapter_key(job)
    for message in chat.messages:
        if message.role == "assistant":
            last_turn = so_far
        so_far = zlib.crc32(f"{message.role}{message.content}".encode(errors="replace"), so_far)
    return last_turn, so_far
