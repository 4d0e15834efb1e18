"""How a task's messages reach a reader or an actor."""
