"""Checks of arguments, and the messages of the errors that they raise.

`validate_*` functions check types, dtypes, shapes and options, and return the argument in the form
that the kernels read. They never read a tensor's values, so they never synchronize with a device.

`find_*` functions state the rules for values, as `Violation`s, and `check_*` functions raise on the
first one. The kernels detect invalid values as they read them, so `find_*` and `check_*` run only
to explain a failure that a kernel reported, or where no kernel reads the values.
"""
