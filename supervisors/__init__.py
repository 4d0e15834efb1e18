"""OTP-style supervision for pykka, and actors that need no thread of their own."""

from supervisors.actors.actor import Actor
from supervisors.actors.system import ActorSystem, Clock
from supervisors.errors import (
    AlreadyPresent,
    AlreadyRegistered,
    AlreadyStarted,
    ChildNotFound,
    ChildRestarting,
    ChildRunning,
    Deadlock,
    GaveUp,
    InvalidSpec,
    MailboxFull,
    StartFailed,
    SupervisorError,
    TooManyChildren,
)
from supervisors.machines.machine import StateMachine
from supervisors.supervision.child import Child, sibling
from supervisors.supervision.delayed import Delayed, send_after, send_interval
from supervisors.supervision.dynamic import DynamicSupervisor
from supervisors.supervision.policy import Backoff
from supervisors.supervision.registry import Registry
from supervisors.supervision.signals import (
    Down,
    Exit,
    Monitor,
    kill,
    link,
    monitor,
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
    "AlreadyRegistered",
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
    "MailboxFull",
    "Monitor",
    "Node",
    "Registry",
    "StartFailed",
    "StateMachine",
    "Supervisor",
    "SupervisorError",
    "SupervisorRef",
    "TooManyChildren",
    "kill",
    "link",
    "monitor",
    "send_after",
    "send_interval",
    "sibling",
    "start_link",
    "unlink",
]
