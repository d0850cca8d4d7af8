"""One module for each command, with a function of the same name. A command never imports another."""
