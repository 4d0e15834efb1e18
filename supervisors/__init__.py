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
from supervisors.machines import StateMachine
from supervisors.supervision.child import Backoff, Child, sibling
from supervisors.supervision.links import (
    Delayed,
    Down,
    Exit,
    Monitor,
    Registry,
    kill,
    link,
    monitor,
    send_after,
    send_interval,
    start_link,
    unlink,
)
from supervisors.supervision.refs import ChildCounts, ChildInfo, Node, SupervisorRef
from supervisors.supervision.supervisor import DynamicSupervisor, Supervisor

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
