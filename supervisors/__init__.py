"""OTP-style supervision for pykka, and actors that need no thread of their own."""

from supervisors.actor import Actor
from supervisors.child import Child, sibling
from supervisors.clock import Clock
from supervisors.dynamic import DynamicSupervisor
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
from supervisors.policy import Backoff
from supervisors.signals import Down, Exit, kill, link, monitor, send_after, start_link, unlink
from supervisors.supervisor import Supervisor
from supervisors.supervisor_ref import SupervisorRef
from supervisors.system import ActorSystem
from supervisors.tree import Node

__all__ = [
    "Actor",
    "ActorSystem",
    "AlreadyPresent",
    "AlreadyStarted",
    "Backoff",
    "Child",
    "ChildNotFound",
    "ChildRestarting",
    "ChildRunning",
    "Clock",
    "Deadlock",
    "Down",
    "DynamicSupervisor",
    "Exit",
    "GaveUp",
    "InvalidSpec",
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
