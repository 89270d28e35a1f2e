"""`tdtrain doctor`: checks, on the user's own machine, of what depends on the machine."""
