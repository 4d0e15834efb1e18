"""Looking into a live runtime and steering it: the control socket, the commands and the REPL."""
