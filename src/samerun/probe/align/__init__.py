"""The probe's part of `align`: the reference writes its steps to files, and the port is compared with them."""
