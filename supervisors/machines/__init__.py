"""State machines, in the manner of OTP's `gen_statem`."""
