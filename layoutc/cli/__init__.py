"""The `layoutc` command. Its flags and JSON keys are public; these modules are not.

A command is a function in a module of its own, registered in `app`. It takes the types of `options`, prints through
`output`, and raises ValueError or OSError to fail. Every command's module is imported at start-up, so torch, Triton,
matplotlib and NetworkX are imported inside the function that needs them.
"""
