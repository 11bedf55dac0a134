"""The machinery of a step. Read it as a gradient goes: op, custody, engine, plan, tracing."""
