"""OTP-style supervision for pykka, and actors that need no thread of their own."""

from supervisors.actors.actor import Actor
from supervisors.actors.system import ActorSystem, Clock
from supervisors.errors import (
    AlreadyPresent,
    AlreadyStarted,
    ChildNotFound,
    ChildRestarting,
    ChildRunning,
    Deadlock,
    GaveUp,
    InvalidSpec,
    StartFailed,
    SupervisorError,
    TooManyChildren,
)
from supervisors.supervision.child import Child, sibling
from supervisors.supervision.dynamic import DynamicSupervisor
from supervisors.supervision.policy import Backoff
from supervisors.supervision.signals import (
    Delayed,
    Down,
    Exit,
    Monitor,
    kill,
    link,
    monitor,
    send_after,
    start_link,
    unlink,
)
from supervisors.supervision.supervisor import Supervisor
from supervisors.supervision.supervisor_ref import ChildCounts, ChildInfo, SupervisorRef
from supervisors.supervision.tree import Node

__all__ = [
    "Actor",
    "ActorSystem",
    "AlreadyPresent",
    "AlreadyStarted",
    "Backoff",
    "Child",
    "ChildCounts",
    "ChildInfo",
    "ChildNotFound",
    "ChildRestarting",
    "ChildRunning",
    "Clock",
    "Deadlock",
    "Delayed",
    "Down",
    "DynamicSupervisor",
    "Exit",
    "GaveUp",
    "InvalidSpec",
    "Monitor",
    "Node",
    "StartFailed",
    "Supervisor",
    "SupervisorError",
    "SupervisorRef",
    "TooManyChildren",
    "kill",
    "link",
    "monitor",
    "send_after",
    "sibling",
    "start_link",
    "unlink",
]
