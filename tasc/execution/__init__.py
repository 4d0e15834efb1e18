"""The one way to call user code: under a timeout, on a thread, a loop or a process."""
