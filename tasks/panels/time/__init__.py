"""Times: how files spell them, how far apart they are, and the calendar of steps that they make."""
