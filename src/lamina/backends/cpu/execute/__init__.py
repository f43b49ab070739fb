"""Running a plan: its table, the native code that walks it, and the threads."""
