"""The probe's part of `align`: the reference writes its steps to a tape, and the port is compared with them."""
