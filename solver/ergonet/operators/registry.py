"""The names of methods and devices. This imports nothing, so that commands start quickly."""

# Each module defines `plan_operator`, and `DEVICES` if it supports more than the CPU.
OPERATORS = {
    "factored": ".factored.planning",
    "contracted": ".contracted.operator",
    "populations": ".populations.operator",
    "sequential": ".sequential.operator",
}
METHODS = ("auto", "closed-form", "direct", *OPERATORS, "truncated")
DEVICES = ("cpu", "cuda")
